"""Read tables over a real C library. Each test runs on the native and on the Python runner."""

import ctypes
import math
import shutil
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import gpuhal
from gpuhal import sdk
from gpuhal.sdk import Field, Out, ReadTable, Row
from gpuhal.sdk.runner import native_module

TYPES = {
    f"{sign}{bits}": getattr(ctypes, f"c_{prefix}int{bits}")
    for bits in (8, 16, 32, 64)
    for sign, prefix in (("i", ""), ("u", "u"))
} | {"f32": ctypes.c_float, "f64": ctypes.c_double}


class Readings(ctypes.Structure):
    _fields_ = tuple(TYPES.items())


@pytest.fixture(autouse=True, params=["native", "python"])
def runner(request, monkeypatch):
    monkeypatch.setenv("GPUHAL_NO_NATIVE", "1" if request.param == "python" else "")
    assert (native_module() is not None) == (request.param == "native")


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    path = tmp_path_factory.mktemp("acme") / "libacme.so"
    source = Path(__file__).with_name("acme.c")
    subprocess.run(["gcc", "-shared", "-fPIC", "-o", path, source], check=True)
    return path


@pytest.fixture
def library(built, tmp_path):
    own_copy = shutil.copy(built, tmp_path)
    return sdk.CLibrary([own_copy], require="acmeInit", errors={3: gpuhal.NotSupported})


def variable(library, name, ctype=ctypes.c_int):
    return ctype.in_dll(library.cdll, name)


def table(*rows, **options):
    return ReadTable(lambda: rows, **options)


def test_a_row_is_one_call_and_each_sample_is_fresh(library):
    fields = {"power_watts": Field("u32", sdk.MILLI), "memory_used_bytes": Field("u64", sdk.MIB)}
    sampler = table(Row(library.bind("acmeRead", Out(Readings)), fields)).sampler(fields)
    readings = variable(library, "readings", Readings)
    for count, milliwatts in enumerate((71_500, 57_010), start=1):
        readings.u32, readings.u64 = milliwatts, count
        assert sampler.read() == {
            "power_watts": milliwatts / 1000,
            "memory_used_bytes": count << 20,
        }
        assert variable(library, "calls").value == count


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=200)
@given(
    content=st.binary(min_size=ctypes.sizeof(Readings), max_size=ctypes.sizeof(Readings))
    | st.sampled_from([bytes([byte]) * ctypes.sizeof(Readings) for byte in (0, 0x7F, 0x80, 0xFF)]),
    scale=st.sampled_from([1, sdk.MIB, sdk.PERCENT, sdk.MICRO]),
)
def test_every_c_type_decodes_exactly(library, content, scale):
    readings = variable(library, "readings", Readings)
    ctypes.memmove(ctypes.byref(readings), content, len(content))
    fields = {f"acme.{name}": Field(name, scale) for name in TYPES}
    sample = table(Row(library.bind("acmeRead", Out(Readings)), fields)).read(fields)
    for name in TYPES:
        raw = getattr(readings, name)
        expected = raw * scale if scale >= 1 else float(raw) / round(1 / scale)
        if (name, raw) in (("u32", 2**32 - 1), ("u64", 2**64 - 1)):
            assert sample.missing[f"acme.{name}"] == "not_supported"
        elif not math.isfinite(expected):
            assert sample.missing[f"acme.{name}"] == "invalid"
        else:
            assert repr(sample[f"acme.{name}"]) == repr(expected)


def test_failures_and_nonsense_become_reasons_and_then_pass(library):
    fields = {"power_watts": Field("u32"), "temperature_celsius": Field("i8", convert=abs)}
    sampler = table(Row(library.bind("acmeRead", Out(Readings)), fields)).sampler(fields)
    readings, status = variable(library, "readings", Readings), variable(library, "status")
    readings.u32, readings.i8 = 71_500, -40
    sample = sampler.read()
    assert (dict(sample), sample.missing) == (
        {"temperature_celsius": 40},
        {"power_watts": "invalid"},
    )
    readings.u32 = 70
    for status.value, reason in ((3, "not_supported"), (-7, "driver_error")):
        missing = sampler.read().missing["power_watts"]
        assert (missing.reason, missing.call, missing.code) == (reason, "acmeRead", status.value)
    status.value = 0
    assert sampler.read() == {"power_watts": 70, "temperature_celsius": 40}


def test_one_call_can_have_its_own_status_for_unsupported(library):
    variable(library, "status").value = 2
    with pytest.raises(gpuhal.NotSupported, match="acmeRead returned 2"):
        library.bind("acmeRead", Out(Readings), unsupported={2})()
    with pytest.raises(gpuhal.DriverError):
        library.call("acmeRead", Out(Readings))


def test_arguments_of_every_kind_arrive_and_a_handle_can_be_renewed(library):
    handle = ctypes.c_void_p(1 << 40)
    echo = library.bind("acmeEcho", handle, -5, b"abc", Out(ctypes.c_uint64), Out(ctypes.c_int))
    fields = {"memory_used_bytes": Field(0), "temperature_celsius": Field(1)}
    sampler = table(Row(echo, fields)).sampler(fields)
    assert sampler.read() == {"memory_used_bytes": (1 << 40) + 3, "temperature_celsius": -5}
    handle.value = 100
    assert sampler.read()["memory_used_bytes"] == 103
    seven_arguments = library.bind("acmeSum", *range(6), Out(ctypes.c_int))
    assert (
        table(Row(seven_arguments, {"power_watts": 1})).read(["power_watts"])["power_watts"] == 15
    )


def test_the_first_row_that_is_supported_serves(library):
    rows = table(
        Row(library.bind("acmeRead_v9", Out(Readings)), {"power_watts": Field("u32")}),
        Row(lambda: None, {"power_watts": 1, "fan_speed_ratio": 1}),
        Row(lambda: 2, {"power_watts": 1}),
        Row(lambda: 3, {"power_watts": 1}),
    )
    assert rows.read(["power_watts"]) == {"power_watts": 2}
    assert rows.supported() == {"power_watts"}


def test_a_constant_row_is_read_once_but_its_failure_is_not_kept(library):
    read = library.bind("acmeRead", Out(Readings))
    rows = table(Row(read, {"clock_sm_max_hertz": Field("u32")}, constant=True))
    variable(library, "status").value = 999
    assert not rows.read(["clock_sm_max_hertz"])
    variable(library, "status").value = 0
    assert all(rows.read(["clock_sm_max_hertz"]) for _ in range(3))
    assert variable(library, "calls").value == 2


def test_a_rate_drops_an_interval_that_is_too_short_or_runs_backwards():
    name, state = "pcie_receive_bytes_per_second", {}
    row = Row(lambda: state["count"], {name: Field(scale=sdk.KIB, rate=True)})
    sampler, seen = table(row, clock=lambda: state["time"]).sampler([name]), []
    for state["time"], state["count"] in ((0, 10), (0.001, 11), (2, 30), (3, 5), (4, 6)):
        sample = sampler.read()
        seen.append(sample.get(name) or sample.missing[name])
    assert seen == ["no_data", "no_data", 10 * 1024, "no_data", 1024]


def test_text_is_decoded_and_junk_is_invalid(library):
    assert library.call("acmeName", 0, sdk.Text(32)) == "Acme One"
    with pytest.raises(gpuhal.InvalidReading):
        library.call("acmeName", 1, sdk.Text(32))


def test_a_search_says_what_it_tried(built):
    with pytest.raises(gpuhal.NoDriver, match=r"libno\.so \(not found\).*it has no otherInit"):
        sdk.CLibrary(["libno.so", str(built)], require="otherInit")


def test_files_give_values_or_typed_reasons(tmp_path):
    (tmp_path / "power").write_text("71500000\n")
    (tmp_path / "temp").write_text("N/A\n")
    rows = table(
        Row(sdk.FileValue(tmp_path / "power"), {"power_watts": sdk.MICRO}),
        Row(sdk.FileValue(tmp_path / "temp"), {"temperature_celsius": sdk.MILLI}),
        Row(sdk.FileValue(tmp_path / "fan", device=tmp_path), {"fan_speed_ratio": 1}),
        Row(sdk.FileValue(tmp_path / "gone/x", device=tmp_path / "gone"), {"energy_joules": 1}),
    )
    sample = rows.read(["power_watts", "temperature_celsius", "fan_speed_ratio", "energy_joules"])
    assert dict(sample) == {"power_watts": 71.5}
    assert sample.missing == {
        "temperature_celsius": "invalid",
        "fan_speed_ratio": "not_supported",
        "energy_joules": "device_lost",
    }


ACME = """
import ctypes, gpuhal
from gpuhal import sdk

class Device(sdk.BaseDevice):
    def identify(self):
        return gpuhal.DeviceInfo()
    def rows(self):
        class Readings(ctypes.Structure):
            _fields_ = [("first", ctypes.c_int8), ("rest", ctypes.c_char * 47)]
        read = self.library.bind("acmeRead", sdk.Out(Readings))
        return [sdk.Row(read, {"power_watts": sdk.Field("first")})]

@sdk.hookimpl
def gpuhal_describe():
    return sdk.PluginInfo(vendor="acme", api=(1, 0))

@sdk.hookimpl
def gpuhal_open(argument):
    device = Device()
    device.library = sdk.CLibrary([argument], require="acmeInit")
    device.library.call("acmeInit")
    backend = sdk.BaseBackend([device])
    backend.close = lambda: device.library.call("acmeShutdown")
    return backend
"""


def test_closing_during_reads_in_many_threads_never_pulls_the_driver_away(library, install_plugin):
    install_plugin("acme", ACME)
    variable(library, "readings", Readings).i8 = 70
    variable(library, "pause_microseconds").value = 200

    def read_until_closed(sampler, reading):
        with pytest.raises(gpuhal.Closed):
            while True:
                assert sampler.read() == {"power_watts": 70}
                reading.set()

    for _ in range(10):
        host, reading = gpuhal.open(f"acme:{library.path}"), threading.Event()
        samplers = [host.devices[0].metrics.sampler(["power_watts"]) for _ in range(4)]
        with ThreadPoolExecutor(8) as pool:
            readers = [pool.submit(read_until_closed, each, reading) for each in samplers * 2]
            reading.wait(30)
            time.sleep(0.005)
            samplers[0].close()
            host.close()
        for reader in readers:
            reader.result()
    assert (variable(library, "running").value, variable(library, "misuses").value) == (0, 0)
