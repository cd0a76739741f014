"""Parts of the CUDA programs that tests run."""

PRELUDE = """
    import ctypes, json, os, time, torch
    MIB = 1 << 20

    def block(mebibytes, device="cuda"):
        return torch.empty(mebibytes * MIB, dtype=torch.uint8, device=device)

    def wait_for_nvml(devices=1):
        # On the emulated driver only: until a reading of each device has begun and ended.
        readings = ctypes.CDLL("libcuda.so.1").emulated_gpu_readings
        wanted = readings() + devices + 1
        while readings() < wanted:
            time.sleep(0.01)
"""
