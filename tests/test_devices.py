"""Many devices and many processes agree with one device. Each needs interpreters of its own."""

import os
import socket
import subprocess
import sys

import numpy as np
import pytest

import jaxbf as bf
from tests.oracles import agrees, normal_mean, normal_mean_log_ml

SCRIPT = """
import sys, jax
folder, *cluster = sys.argv[1:]
if cluster:
    jax.distributed.initialize(cluster[0], num_processes=2, process_id=int(cluster[1]))
import numpy as np, jaxbf as bf
from jaxbf._engine import Engine
from tests.oracles import normal_mean

call, spans = Engine.call, set()
def spy(engine, program, *args):
    spans.update(len(x.device_set) for x in jax.tree.leaves(program.output_shardings))
    return call(engine, program, *args)
Engine.call = spy

# Devices share the rows of a block, which threads do not have.
sampler = None if cluster else bf.NUTS(chain_method="vectorized")
own = (150, bf.Bridge()) if cluster else (150, None)
for name, count, method in (("own", *own), ("pooled", 12_000, None)):
    result = bf.sensitivity(
        bf.Model(normal_mean), grid={"scale": np.geomspace(0.1, 10, count)}, method=method, seed=1,
        share_draws=name == "pooled", checkpoint=f"{folder}/{name}{jax.process_index()}",
        sampler=sampler,
    )
    result.save(f"{folder}/{name}{jax.process_index()}.nc")
assert spans == {jax.local_device_count()}, spans
"""


def launch(folder, num_devices, *cluster):
    settings = {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": str(num_devices)}
    return subprocess.Popen(
        [sys.executable, "-c", SCRIPT, folder, *cluster], env=os.environ | settings
    )


def check(path):
    result = bf.load(path)
    cells = slice(None, None, len(result.log_ml) // 150)
    truth = [normal_mean_log_ml(scale=scale) for scale in result.grid["scale"][cells]]
    assert result.reliable.all()
    assert result.mcse.max() <= 0.02
    assert np.max(np.abs(result.log_ml[cells] - truth) / result.mcse[cells]) < 4.5
    return result


def test_four_devices(tmp_path):
    assert launch(tmp_path, 4).wait() == 0
    for name in ("own", "pooled"):
        check(tmp_path / f"{name}0.nc")


@pytest.mark.slow
def test_two_processes(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    processes = [launch(tmp_path, 1, address, rank) for rank in "01"]
    try:
        assert [process.wait(300) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()
    for name in ("own", "pooled"):
        first, second = (check(tmp_path / f"{name}{rank}.nc") for rank in "01")
        np.testing.assert_array_equal(first.log_ml, second.log_ml)
        shares = [bf.load(tmp_path / f"{name}{rank}").reliable for rank in "01"]
        assert (shares[0] | shares[1]).all()
        assert max(share.mean() for share in shares) < 0.9


def test_choosing_devices():
    options = {"grid": {"scale": [1, 2]}, "seed": 1}
    result = bf.sensitivity(bf.Model(normal_mean), devices=1, **options)
    agrees(result, [normal_mean_log_ml(scale=scale) for scale in (1, 2)])
    for devices in (0, 99, [], "gpu"):
        with pytest.raises(ValueError, match="give a number from 1"):
            bf.sensitivity(bf.Model(normal_mean), devices=devices, **options)
