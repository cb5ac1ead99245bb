import subprocess
import sys
from pathlib import Path


def test_what_a_gpu_would_run_runs_on_a_device_with_its_rules():
    tests = Path(__file__).with_name("on_second_device.py")
    done = subprocess.run([sys.executable, "-m", "pytest", "-q", "--tb=short", tests], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
