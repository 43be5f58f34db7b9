"""The host's contract, which is the same in-process and isolated."""

import os
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import gpuhal


@pytest.fixture(params=[False, True], ids=["in-process", "isolated"])
def isolated(request):
    return request.param


@pytest.fixture
def host(toy, isolated):
    with gpuhal.open(toy, isolated=isolated, writable=True) as host:
        yield host


def test_reads_come_in_base_units(host):
    device = host.devices[1]
    assert (device.info.id, device.info.vendor, device.info.index) == ("TOY-1abc", "toy", 1)
    assert device.memory.usage().used_bytes == 2 << 20
    assert device.clock.current_hertz("sm") == 1_410_000_000
    assert device.processes() == (gpuhal.Process(745, 1 << 20),)
    sample = device.metrics.read(["power_watts", "fan_speed_ratio"])
    assert dict(sample) == {"power_watts": 72.5}
    assert sample.missing["fan_speed_ratio"].reason == "not_supported"
    assert host.environment([0, device]) == {"TOY_DEVICES": "TOY-0abc,TOY-1abc"}


def test_absent_parts_raise_not_supported_and_name_the_device(host):
    device = host.devices[0]
    for call in (device.memory.retired_pages, device.topology.board, device.runtime.stream):
        with pytest.raises(gpuhal.NotSupported, match="TOY-0abc"):
            call()
    assert "memory.usage" in device.capabilities
    assert not {"memory.retired_pages", "runtime", "partitions"} & device.capabilities


def test_misspelt_names_get_the_nearest(host):
    device = host.devices[0]
    with pytest.raises(ValueError, match="did you mean 'power_watts'"):
        device.metrics.sampler(["power"])
    with pytest.raises(ValueError, match="did you mean 'memory'"):
        device.clock.current_hertz("mem")
    with pytest.raises(ValueError, match="did you mean 'vbios_version'"):
        device.details(["vbios"])
    with pytest.raises(TypeError, match="list"):
        device.metrics.read("power_watts")


def test_devices_are_found_by_position_id_prefix_or_address(host):
    for key in (2, "TOY-2abc", "toy-2", "12:00.0", gpuhal.PciAddress(0, 0x12)):
        assert host.device(key) is host.devices[2]
    with pytest.raises(gpuhal.NoSuchDevice, match="ambiguous"):
        host.device("TOY-")
    for key in (4, -1, "", "GPU-"):
        with pytest.raises(gpuhal.NoSuchDevice, match="no device"):
            host.device(key)


def test_each_sampler_has_its_own_baseline(host):
    rate, metrics = "pcie_receive_bytes_per_second", host.devices[0].metrics
    assert metrics.read([rate], window_seconds=0.2)[rate] == pytest.approx(1000, rel=0.5)
    assert metrics.read([rate]).missing[rate].reason == "no_data"
    assert rate in host.snapshot([rate], window_seconds=0.1).devices[3].metrics


def test_a_lost_device_stays_listed_and_failed(host, tmp_path):
    (tmp_path / "power.1").write_text("lost")
    snapshot = host.snapshot()
    assert [device.health.state for device in snapshot.devices] == ["ok", "failed", "ok", "ok"]
    lost = snapshot.devices[1].missing["power_watts"]
    assert (lost.reason, lost.call, lost.code) == ("device_lost", "toyRead", 15)
    (tmp_path / "power.1").unlink()
    assert host.devices[1].health().state == "ok"


def test_a_plugins_bug_is_a_driver_error(host, tmp_path):
    (tmp_path / "processes.0").write_text("bug")
    with pytest.raises(gpuhal.DriverError, match="TOY-0abc: ZeroDivisionError: a bug"):
        host.devices[0].processes()
    assert host.snapshot().devices[0].processes is None
    assert host.devices[0].details(["toy.handle"]).missing == {"toy.handle": "driver_error"}


def test_a_device_with_no_identity_keeps_its_place(toy, isolated, tmp_path):
    (tmp_path / "identify.1").write_text("lost")
    with gpuhal.open(toy, isolated=isolated) as host:
        assert [it.info.id for it in host.devices] == ["TOY-0abc", "toy#1", "TOY-2abc", "TOY-3abc"]


def test_ids_stay_unique_when_uuids_repeat(toy):
    with gpuhal.open(toy, "toy", "toy:/nonexistent") as host:
        ids = [device.info.id for device in host.devices]
    assert ids[::4] == ["TOY-0abc", "toy@0000:10:00.0", "toy#8"]
    assert len(set(ids)) == 12


def test_a_snapshot_survives_json_and_pickle(host):
    snapshot = host.snapshot()
    assert len(snapshot.links) == 6
    assert snapshot.links[0] == host.link(0, 1)
    assert (snapshot.links[0].path, snapshot.links[0].direct_links) == ("host_bridge", 2)
    assert snapshot.devices[0].info == host.devices[0].info
    assert gpuhal.Snapshot.from_json(snapshot.to_json()) == snapshot
    assert pickle.loads(pickle.dumps(snapshot)) == snapshot
    with pytest.raises(TypeError):
        snapshot.devices[0].metrics["power_watts"] = 0


def test_xids_reach_both_health_and_the_waiter_until_acknowledged(host, tmp_path):
    device = host.devices[0]
    (tmp_path / "xid.0").write_text("31")
    assert device.health().state == "ok"
    (tmp_path / "xid.0").write_text("79")
    assert device.health().state == "failed"
    assert [device.events.wait(1).code for _ in range(2)] == [31, 79]
    assert device.events.wait(0) is None
    device.events.acknowledge()
    assert device.health() == gpuhal.Health("ok")


def test_a_failing_poll_does_not_hide_the_xids_that_came_before(host, tmp_path):
    for text in ("48", "error"):
        (tmp_path / "xid.0").write_text(text)
        assert [finding.code for finding in host.devices[0].health().findings] == ["xid_48"]


def test_a_scheduler_overrides_the_health_table(toy, isolated, tmp_path):
    (tmp_path / "xid.0").write_text("94")
    overrides = {"xid_94": ("critical", "drain")}
    with gpuhal.open(toy, isolated=isolated, health_overrides=overrides) as host:
        health = host.snapshot().devices[0].health
    assert (health.state, health.findings[0].action) == ("failed", "drain")
    with pytest.raises(ValueError, match="did you mean 'power_brake'"):
        gpuhal.open(toy, health_overrides={"power_break": "info"})


def test_settings_are_checked_and_restored_after_a_half_failed_change(host, tmp_path):
    settings = host.devices[0].settings
    for wrong in (50, "250", True, float("nan")):
        with pytest.raises(ValueError, match="power_limit_watts"):
            settings.set("power_limit_watts", wrong)
    with pytest.raises(KeyError), settings.temporarily({"power_limit_watts": 200}):
        assert settings.get("power_limit_watts").current == 200
        raise KeyError
    assert settings.get("power_limit_watts").current == 300
    (tmp_path / "compute_mode.0").write_text("bug")
    change = {"power_limit_watts": 250, "compute_mode": "prohibited"}
    with pytest.raises(gpuhal.DriverError), settings.temporarily(change):
        pytest.fail("the block must not run")
    assert settings.get("power_limit_watts").current == 300


def test_a_setting_that_cannot_be_put_back_is_named(host, tmp_path):
    change = host.devices[0].settings.temporarily({"power_limit_watts": 200})
    with pytest.raises(gpuhal.DeviceLost, match="power_limit_watts could not be put back"), change:
        (tmp_path / "power_limit_watts.0").write_text("lost")


def test_nothing_writes_unless_writable(toy, isolated):
    with gpuhal.open(toy, isolated=isolated) as host:
        settings = host.devices[0].settings
        for write in (
            lambda: settings.set("power_limit_watts", 200),
            lambda: settings.reset("power_limit_watts"),
            lambda: settings.run("clear_ecc_counts"),
            settings.temporarily({"power_limit_watts": 200}).__enter__,
            settings.bind_thread,
        ):
            with pytest.raises(gpuhal.NoPermission, match="writable=True"):
                write()
        assert settings.get("power_limit_watts").current == 300


def test_binding_moves_the_calling_thread_alone(host):
    settings, everywhere = host.devices[0].settings, os.sched_getaffinity(0)

    def bind_and_unbind():
        settings.bind_thread()
        bound = os.sched_getaffinity(0), os.sched_getaffinity(os.getpid())
        settings.unbind_thread()
        return (*bound, os.sched_getaffinity(0))

    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(bind_and_unbind).result() == ({min(everywhere)}, everywhere, everywhere)


def test_threads_share_a_sampler(host):
    with host.devices[0].metrics.sampler(["power_watts"]) as sampler, ThreadPoolExecutor(8) as pool:
        assert set(pool.map(lambda _: sampler.read()["power_watts"], range(400))) == {71.5}
    with pytest.raises(gpuhal.Closed):
        sampler.read()


def test_closing_is_final_repeatable_and_wakes_a_waiter(host):
    device = host.devices[0]
    sampler = device.metrics.sampler(["power_watts"])
    threading.Timer(0.2, host.close).start()
    with pytest.raises(gpuhal.Closed):
        device.events.wait()
    host.close()
    for use in (sampler.read, device.health, device.memory.usage, host.snapshot):
        with pytest.raises(gpuhal.Closed, match="closed"):
            use()
    sampler.close()


@pytest.mark.filterwarnings("ignore:This process.*is multi-threaded")
def test_a_forked_child_is_refused_and_opens_its_own(host, toy, isolated):
    sampler = host.devices[0].metrics.sampler(["power_watts"])
    sampler.read()
    if (pid := os.fork()) == 0:
        status = 1
        try:
            for use in (sampler.read, host.snapshot):
                with pytest.raises(gpuhal.Closed, match="fork"):
                    use()
            sampler.close()
            host.close()
            with gpuhal.open(toy, isolated=isolated) as own:
                status = 0 if own.devices[0].health().state == "ok" else 2
        finally:
            os._exit(status)
    assert os.waitpid(pid, 0)[1] == 0
    assert sampler.read()["power_watts"] == 71.5
