"""Parts of the CUDA programs that tests run."""

PRELUDE = """
    import ctypes, json, os, time, torch
    MIB = 1 << 20

    def block(mebibytes, device="cuda"):
        return torch.empty(mebibytes * MIB, dtype=torch.uint8, device=device)

    def take_outside(mebibytes):
        # On the emulated driver only: as a library that calls cudaMalloc would.
        size = ctypes.c_size_t(mebibytes * MIB)
        assert ctypes.CDLL(None).cudaMalloc(ctypes.byref(ctypes.c_void_p()), size) == 0

    def wait_for_nvml(devices=1):
        # On the emulated driver only: until a reading of each device has begun and ended.
        readings = ctypes.CDLL("libcuda.so.1").emulated_gpu_readings
        wanted = readings() + devices + 1
        while readings() < wanted:
            time.sleep(0.01)
"""

LEAK_THEN_OOM = """
    model = torch.nn.Sequential(torch.nn.Linear(256, 1024), torch.nn.ReLU(), torch.nn.Linear(1024, 64)).cuda()
    optimizer = torch.optim.Adam(model.parameters())
    frames = []
    for step in range(1000):
        batch = torch.randn(300 + 100 * (step % 3), 256, device="cuda")
        loss = model(batch).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        frames.append(torch.empty(3 * MIB, dtype=torch.uint8, device="cuda"))
        time.sleep(0.02)
        if step % 20 == 10:
            wait_for_nvml()
"""
"""Follows `PRELUDE`. On `SMALL_DEVICE` it dies in about 55 steps."""
SMALL_DEVICE = {"EMULATED_GPU_MEMORY": 256 << 20, "EMULATED_GPU_CONTEXT": 24 << 20}
