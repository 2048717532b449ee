"""A trainer that injects faults. It is configured by environment variables, which workers inherit."""

import os
import time
from pathlib import Path

from neuroevo.trainers.gradient import SoapTrainer


class FaultInjectingTrainer(SoapTrainer):
    """Injects $FAULT into each network whose first layer has a width in $FAULTY_WIDTHS."""

    def train(self, evaluator, request):
        fault, widths = os.environ["FAULT"], os.environ["FAULTY_WIDTHS"].split(",")
        faulty_indices = [
            index for index, genome in enumerate(request.genomes) if str(genome["layers"][0]["width"]) in widths
        ]
        if faulty_indices and fault == "raise":
            raise MemoryError("too big")
        if faulty_indices and fault == "exit":
            os._exit(1)
        if (
            faulty_indices
            and fault == "exit once"
            and not (marker_path := Path(os.environ["FAULT_MARKER_PATH"])).exists()
        ):
            marker_path.touch()
            os._exit(1)
        while faulty_indices and fault == "hang":
            time.sleep(0.01)
        for index in faulty_indices if fault == "nan weights" else ():
            next(request.modules[index].parameters()).data.fill_(float("nan"))
        outputs = super().train(evaluator, request)
        for index in faulty_indices if fault in ("nan", "inf", "-inf") else ():
            outputs[index].loss = float(fault)
        return outputs
