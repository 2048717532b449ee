"""IPPSO's encoding (Wang, Sun, Xue & Zhang 2018): a layer is a two-byte IP-style address whose subnet is its kind."""

from collections.abc import Sequence

from numpy.random import Generator
from pydantic import Field

from neuroevo.core.records import Genome
from neuroevo.encodings.chain_config import MAX_LAYER_COUNT
from neuroevo.encodings.dag import DagConfig, DagEncoding, Node

#: Each kind's base address, and its fields' bit widths from the highest bit down. A field stores its value minus one.
SUBNETS: dict[str, tuple[int, dict[str, int]]] = {
    "conv": (0 << 8, {"kernel": 3, "width": 7, "stride": 2}),
    "pool": (16 << 8, {"kernel": 2, "stride": 2, "mode": 1, "unused": 6}),
    "dense": (24 << 8, {"width": 11}),
    "disabled": (32 << 8, {"unused": 11}),
}
_HIGH_BYTE_COUNT = 40  #: The subnets cover the high bytes below this.
_MUTABLE_BIT_COUNT = 11  #: The low bits, which are field bits in every subnet.


def encode_address(kind: str, **fields: int) -> int:
    """Return the address of a layer. Omitted fields are 1."""
    base_address, bit_widths = SUBNETS[kind]
    offset = 0
    for name, bit_width in bit_widths.items():
        offset = offset << bit_width | fields.get(name, 1) - 1
    return base_address + offset


def decode_address(address: int) -> tuple[str, dict[str, int]]:
    """Return the kind and the fields of the layer at `address`."""
    kind = next(kind for kind, (base_address, _) in reversed(SUBNETS.items()) if address >= base_address)
    offset, fields = address - SUBNETS[kind][0], {}
    for name, bit_width in reversed(SUBNETS[kind][1].items()):
        offset, stored_value = divmod(offset, 1 << bit_width)
        fields[name] = stored_value + 1
    return kind, {name: value for name, value in fields.items() if name != "unused"}


class IppsoConfig(DagConfig):
    """The layer counts of an `IppsoEncoding`."""

    slots: int = Field(default=8, ge=2, le=MAX_LAYER_COUNT)  #: The last is the output layer, which has no genes.
    most_dense: int = Field(default=3, ge=1)  #: The maximum number of dense layers, including the output layer.


class IppsoEncoding(DagEncoding):
    """CNNs as a fixed number of address slots. A slot can be disabled, so a fixed-length vector encodes any depth."""

    config_type = IppsoConfig
    config: IppsoConfig

    @property
    def dimensions(self) -> int:
        """The length of the vector that `decode` takes: two bytes per hidden slot."""
        return 2 * (self.config.slots - 1)

    def decode(self, positions: Sequence[float]) -> Genome:
        """Return the genome for a vector in [0, 1].

        A high byte ranges over only the subnets that its slot allows, so no address is invalid and needs resampling.
        """
        addresses, dense_count = [], 1
        for slot, (high_position, low_position) in enumerate(zip(positions[::2], positions[1::2], strict=True)):
            kinds = ["conv"] if slot == 0 else ["dense", "disabled"] if dense_count > 1 else list(SUBNETS)
            if dense_count >= self.config.most_dense or slot < self.config.slots - self.config.most_dense:
                kinds = [kind for kind in kinds if kind != "dense"]
            high_bytes = [byte for byte in range(_HIGH_BYTE_COUNT) if decode_address(byte << 8)[0] in kinds]
            high_byte = high_bytes[_to_bin_index(high_position, len(high_bytes))]
            kind, fields = decode_address(high_byte << 8 | _to_bin_index(low_position, 256))
            dense_count += kind == "dense"
            if kind != "disabled":
                addresses.append(encode_address(kind, **fields))
        return {"addresses": _format_addresses(addresses), **self.training_genes}

    def decode_nodes(self, genome: Genome) -> list[Node]:
        """Return one node per address."""
        return [
            Node("max" if fields.pop("mode") == 1 else "mean", **fields) if kind == "pool" else Node(kind, **fields)  # type: ignore[arg-type]
            for kind, fields in map(decode_address, _parse_addresses(genome))
        ]

    def sample(self, rng: Generator) -> Genome:
        """Return the genome of a uniformly random vector."""
        return self.decode(rng.random(self.dimensions).tolist())

    def mutate(self, genome: Genome, rng: Generator) -> Genome:
        """Return a copy with one field bit of one layer flipped."""
        addresses = _parse_addresses(genome)
        index = rng.integers(len(addresses))
        kind, fields = decode_address(addresses[index] ^ 1 << int(rng.integers(_MUTABLE_BIT_COUNT)))
        addresses[index] = encode_address(kind, **fields)
        return {**genome, "addresses": _format_addresses(addresses)}

    def cross(self, first: Genome, second: Genome, rng: Generator) -> Genome:
        """Return the convolution and pooling layers of `first`, followed by the dense layers of `second`."""
        first_layers, second_layers = (
            zip(parent["addresses"], self.decode_nodes(parent), strict=True) for parent in (first, second)
        )
        spatial_addresses = [address for address, node in first_layers if node.operation != "dense"]
        dense_addresses = [address for address, node in second_layers if node.operation == "dense"]
        return {**first, "addresses": (spatial_addresses + dense_addresses)[: self.config.slots - 1]}

    def features(self, genome: Genome) -> Sequence[float]:
        """Return the layer count of each kind, the first convolution's fields and the narrowest width, scaled."""
        specs = self.get_layer_specs(genome)
        counts = [sum(spec.kind == kind for spec in specs) / 4 for kind in ("conv", "pool", "dense")]
        conv = next(spec for spec in specs if spec.kind == "conv")
        min_width = min(spec.output_shape[0] for spec in specs[:-1])
        return [*counts, conv.stride / 4, conv.kernel / 8, conv.output_shape[0] / 128, min_width.bit_length() / 6]


def _to_bin_index(position: float, bin_count: int) -> int:
    return min(int(position * bin_count), bin_count - 1)


def _format_addresses(addresses: Sequence[int]) -> list[str]:
    return [f"{address >> 8}.{address & 255}" for address in addresses]


def _parse_addresses(genome: Genome) -> list[int]:
    return [int(high) << 8 | int(low) for high, low in (text.split(".") for text in genome["addresses"])]
