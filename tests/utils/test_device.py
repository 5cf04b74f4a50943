import io
import os
from unittest import mock

import pytest
import torch

from retrodream.utils.device import DeviceContext, get_cpu_count, use_thread_count

CGROUP_V1 = {"/sys/fs/cgroup/cpu/cpu.cfs_quota_us": "200000", "/sys/fs/cgroup/cpu/cpu.cfs_period_us": "100000"}


@pytest.mark.parametrize(
    ("files", "expected_count"),
    [({"/sys/fs/cgroup/cpu.max": "150000 100000"}, 2), (CGROUP_V1, 2), ({"/sys/fs/cgroup/cpu.max": "max 100000"}, 64)],
)
def test_cpu_count_honors_the_cgroup_quota(files, expected_count):
    with (
        mock.patch.object(os, "cpu_count", return_value=64),
        mock.patch.object(os, "sched_getaffinity", return_value=set(range(64)), create=True),
        mock.patch.object(os.path, "exists", files.__contains__),
        mock.patch("builtins.open", lambda path: io.StringIO(files[path])),
    ):
        cpu_count = get_cpu_count()
    assert cpu_count == expected_count


def test_torch_thread_count_is_limited_to_the_cpu_count():
    with use_thread_count(get_cpu_count() + 3):
        DeviceContext.select("cpu")
        assert torch.get_num_threads() == get_cpu_count()


@pytest.mark.parametrize(
    ("capabilities", "expected_dtype"),
    [
        ({"avx2": True, "avx512_f": True}, torch.float32),
        ({"avx512_bf16": True}, torch.bfloat16),
        ({"amx_bf16": True}, torch.bfloat16),
    ],
)
def test_auto_precision_depends_on_the_cpu_capabilities(monkeypatch, capabilities, expected_dtype):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: capabilities)
    assert DeviceContext.select("cpu").dtype == expected_dtype
