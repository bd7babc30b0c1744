"""Stands in for AMD SMI's package, with the keys, units and "N/A" of its release 7.0. CARD, as JSON, changes answers.

A null there makes the function raise. "missing" takes it away, as in an older release.
"""

import json
import os

_ANSWERS = {
    "gpu_device_uuid": "a4ff74a1-0000-1000-80e9-6f1c2b3d4e5f",
    "gpu_asic_info": {"market_name": "AMD Instinct MI300X", "target_graphics_version": "gfx942", "oam_id": 5},
    "gpu_driver_info": {"driver_name": "amdgpu", "driver_version": "6.14.14", "driver_date": "N/A"},
    "gpu_enumeration_info": {"drm_render": 128, "drm_card": 1, "hsa_id": 2, "hip_id": 0, "hip_uuid": "GPU-a4e96f1c"},
    "gpu_kfd_info": {"kfd_id": 1234, "node_id": 2, "current_partition_id": 0},
    "gpu_compute_partition": "SPX",
    "gpu_activity": {"gfx_activity": 80, "umc_activity": 30, "mm_activity": "N/A"},
    "gpu_vram_usage": {"vram_total": 196592, "vram_used": 2048},
    "power_info": {"current_socket_power": 600, "average_socket_power": "N/A", "power_limit": 750000000},
    "gpu_process_list": [],
    "violation_status": {"active_ppt_pwr": False, "active_socket_thrm": False, "active_hbm_thrm": "N/A"},
} | json.loads(os.environ.get("CARD", "{}"))
_HANDLE, _started = object(), []


class AmdSmiException(Exception):
    pass


def amdsmi_init(flag=2):
    if "init" in _ANSWERS:
        raise AmdSmiException("Error code:\n\t34 | AMDSMI_STATUS_DRIVER_NOT_LOADED")
    _started.append(flag)


def amdsmi_get_processor_handles():
    return [_HANDLE] * len(_started[:1])


def __getattr__(name):
    if (answer := _ANSWERS.get(name.removeprefix("amdsmi_get_"), "missing")) == "missing":
        raise AttributeError(name)

    def query(processor_handle):
        if processor_handle is not _HANDLE or answer is None:
            raise AmdSmiException("AMDSMI_STATUS_NOT_SUPPORTED")
        return answer

    return query
