"""Launches each pickled (workload, kernel) once, in allocations with no room to spare."""

import pickle
import sys
from contextlib import ExitStack
from pathlib import Path

from tuner.measure.contender import WORKSPACE, KernelContender
from tuner.measure.data import Data
from tuner.measure.driver import Device
from tuner.measure.routes import checked_routing
from tuner.runtime.devices import gpu_at


def main():
    device, gpu = Device(0), gpu_at(0)
    cases = pickle.loads(Path(sys.argv[1]).read_bytes())
    for index, (gemm, kernel) in enumerate(cases):
        print(f"case {index}: {gemm}", flush=True)  # the sanitizer's findings follow it
        with ExitStack() as owner:
            contender = KernelContender(kernel, gemm, gpu, device, owner)
            sizes = {each.name: each.bytes for each in gemm.operands} | {WORKSPACE: contender.workspace_bytes}
            addresses = {name: device.allocate(size, owner) if size else 0 for name, size in sizes.items()}
            for each in (gemm.a, gemm.b, *gemm.extras):
                device.fill_bytes(addresses[each.name], each.bytes, 1)
            if gemm.experts:
                name, indices = checked_routing(gemm, Data.EXACT).operand(gemm)
                device.write(addresses[name], indices)
            contender.launch(addresses)
            device.synchronize()
    print(f"launched {len(cases)}")


if __name__ == "__main__":
    main()
