"""The CPU kernels under AddressSanitizer and ThreadSanitizer. tools/sanitize-gpu covers the GPU."""

import os
import shlex
import shutil
import subprocess

import pytest
from helpers import RELAY
from stress import POLLING, SUCCESS, stress

pytestmark = pytest.mark.skipif(not shutil.which("g++"), reason="g++ is not installed")
FAULTS = {
    "address": (
        "rows/cpu.h",
        "memcpy(to, from, bytes)",
        "memcpy(to, from, bytes + 8)",
    ),
    "thread": (
        "platform/cpu.h",
        "__atomic_load_n(flag, __ATOMIC_ACQUIRE)",
        "__atomic_load_n(flag, 0)",
    ),
}


@pytest.fixture(params=FAULTS)
def sanitizer(request):
    return request.param


@pytest.fixture
def sanitized(sanitizer):
    query = ["g++", f"-print-file-name=lib{sanitizer[0]}san.so"]
    library = subprocess.run(query, capture_output=True, text=True).stdout.strip()
    if not os.path.isabs(library):
        pytest.skip(f"g++ lacks the {sanitizer} sanitizer")
    # The last -O counts. This one leaves more accesses to check, and compiles far sooner.
    compile_ = f'g++ "$@" -Og -g1 -fsanitize={sanitizer}'
    return {
        # The compiler itself must run without the preloaded library.
        "CXX": shlex.join(["env", "-u", "LD_PRELOAD", "sh", "-c", compile_, "g++"]),
        "LD_PRELOAD": library,
        "ASAN_OPTIONS": "detect_leaks=0",
        "TSAN_OPTIONS": "halt_on_error=1",
    }


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"unmapped": [1, 2]}, RELAY, POLLING], ids=str)
def test_nothing_is_reported(tmp_path, seed, sanitized, options):
    result = stress(tmp_path, options, seed, **sanitized)
    assert SUCCESS in result.stdout and "Sanitizer" not in result.stderr, result.stderr


@pytest.mark.slow
def test_a_planted_fault_is_reported(tmp_path, seed, sanitizer, sanitized):
    result = stress(tmp_path, {}, seed, edit=FAULTS[sanitizer], **sanitized)
    assert f"{sanitizer.title()}Sanitizer" in result.stderr and "ll_ep" in result.stderr
