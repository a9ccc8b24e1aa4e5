"""The process that compiles for one device. The command starts it; see `devices.launcher`."""

import gzip
import hashlib
import json
import os
import pickle
import re
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from experiments.benchmarks import jax_layers, networks
from experiments.benchmarks.absent import devices, hlo
from experiments.benchmarks.absent.results import Counts, Job, Result
from experiments.benchmarks.jax_layers import BATCH_AXIS_NAME, Arrays
from experiments.benchmarks.rows import Network, Row

Step = tuple[Callable[[Arrays], Any], Arrays, Arrays]  # with its inputs' types and partition specs
_DEVICES = 4  # of a sharded row


class Compiled(NamedTuple):
    """What the compiler makes of a program."""

    text: str
    held: int  # bytes of arguments and results
    temporary: int


def work() -> None:
    """Reads its orders from the standard input, and writes one result for each job."""
    device, orders, cache, dump = pickle.load(sys.stdin.buffer)
    with os.fdopen(os.dup(1), "wb") as channel:
        os.dup2(2, 1)  # what the compilers print must not mix with the results
        for job, contenders in orders.items():
            result: Result = {}
            for contender in contenders:
                try:
                    result[contender] = _measure(device, job, contender, cache, dump)
                except Exception as error:
                    result[contender] = traceback.format_exception_only(error)[0].strip()
            pickle.dump(result, channel)
            channel.flush()


def _measure(
    device: str, job: Job, contender: str, cache: Path | None, dump: Path | None
) -> Counts:
    compiled = _compiled(device, _lowered(device, job, contender), cache)
    program = hlo.Program(compiled.text)
    x_bytes = job.row.nbytes // _device_count(job)
    costs = [
        (each.name, each.cycles / 1000 if device == devices.V5E else each.bytes / x_bytes)
        for each in program.kernels()
    ]
    if dump:
        stem = re.sub(r"\W+", "-", f"{device} {job.name} {contender}")
        (dump / f"{stem}.hlo").write_text(compiled.text)
        (dump / f"{stem}.txt").write_text("".join(f"{c:10.3f} {name}\n" for name, c in costs))
    return Counts(
        kernels=sum("-done" not in name for name, _ in costs),
        cost=sum(cost for _, cost in costs),
        memory=compiled.held + compiled.temporary,
        temporary=compiled.temporary,
        collectives=program.collectives(),
    )


def _compiled(device: str, lowered: jax.stages.Lowered, cache: Path | None) -> Compiled:
    entry = _cache_entry(cache, device, lowered.as_text()) if cache else None
    if entry and entry.exists():
        return Compiled(*json.loads(gzip.decompress(entry.read_bytes())))
    program: Any = lowered.compile(devices.COMPILER_OPTIONS[device])
    memory = program.memory_analysis()
    held = memory.argument_size_in_bytes + memory.output_size_in_bytes - memory.alias_size_in_bytes
    compiled = Compiled(program.as_text(), held, memory.temp_size_in_bytes)
    if entry:
        entry.write_bytes(gzip.compress(json.dumps(compiled).encode(), compresslevel=1))
    return compiled


def _lowered(device: str, job: Job, contender: str) -> jax.stages.Lowered:
    mesh = Mesh(devices.describe(device, _device_count(job)), (BATCH_AXIS_NAME,))
    if isinstance(job.row, Network):
        step, inputs, specs = _network_step(job.row, contender, mesh)
    else:
        step, inputs, specs = _layer_step(job.row, job.which, contender, mesh)
    shardings = jax.tree.map(lambda spec: NamedSharding(mesh, spec), specs)
    return jax.jit(step, in_shardings=(shardings,)).lower(inputs)


def _layer_step(row: Row, which: str, contender: str, mesh: Mesh) -> Step:
    def spec(array: jax.ShapeDtypeStruct) -> PartitionSpec:
        split = row.split_by and array.ndim > 1
        return PartitionSpec(BATCH_AXIS_NAME) if split else PartitionSpec()

    layer, inputs = jax_layers.layer(row, contender), jax_layers.input_types(row)
    specs = jax.tree.map(spec, inputs)
    if row.split_by == "shard_map":
        layer = jax.shard_map(
            layer,
            mesh=mesh,
            in_specs=(specs["operands"], specs["constants"]),
            out_specs=(specs["cotangents"], PartitionSpec()),
        )
    return jax_layers.step(layer, which), inputs, specs


def _network_step(network: Network, contender: str, mesh: Mesh) -> Step:
    """The devices divide a scanned model's batch, and its blocks' weights.

    Unless its activations are pinned, the compiler may split them by feature, as the weights are.
    """

    def weight_spec(array: jax.ShapeDtypeStruct) -> PartitionSpec:
        if array.ndim < 3 or array.shape[-1] % _DEVICES:
            return PartitionSpec()
        return PartitionSpec(*[None] * (array.ndim - 1), BATCH_AXIS_NAME)

    by_batch = NamedSharding(mesh, PartitionSpec(BATCH_AXIS_NAME)) if network.pinned else None
    step, inputs = networks.training_step(network, contender, activations=by_batch)
    specs = jax.tree.map(lambda _: PartitionSpec(), inputs)
    if network.scanned:
        specs["x"] = specs["target"] = PartitionSpec(BATCH_AXIS_NAME)
        specs["params"]["blocks"] = jax.tree.map(weight_spec, inputs["params"]["blocks"])
    return step, inputs, specs


def _device_count(job: Job) -> int:
    sharded = job.row.scanned if isinstance(job.row, Network) else job.row.split_by
    return _DEVICES if sharded else 1


def _cache_entry(cache: Path, device: str, lowered: str) -> Path | None:
    """A file named by all that decides the compiled program, so that it is never out of date."""
    if "CustomSPMDPartitioning" in lowered:  # what each shard runs is not in the text
        return None
    description = Path(devices.__file__).read_text()
    key = repr((lowered, devices.versions(device), os.environ.get("XLA_FLAGS"), description))
    return cache / f"{device}-{hashlib.sha256(key.encode()).hexdigest()[:32]}.json.gz"
