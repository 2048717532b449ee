"""A plugin for ablations: the strategy `starters` trains the encoding's initial genomes, and never varies one."""

import neuroevo as ne
from neuroevo.strategies.sampling import propose_initial_genomes


@ne.register("strategy", "starters")
class StartersOnly(ne.Strategy):
    """Proposes initial genomes in an order that spans their sizes."""

    def propose(self, request):
        return propose_initial_genomes(self.space, request)
