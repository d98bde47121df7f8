"""`make bench`. Run nothing else meanwhile. It exits non-zero if any target is missed."""

import functools
import platform
import tempfile
from pathlib import Path

import click

import playground
from benchmarks import accuracy, features, latency, peers, speed, subjects
from benchmarks.clients import Http, InProcess
from benchmarks.http_overhead import measure_http_overhead
from benchmarks.oversized_files import measure_oversized_files
from benchmarks.table import Table
from playground.architectures.lstm import LstmConfig
from playground.models.formats.model_directory import ModelDirectory, write_directory
from playground.models.formats.source import ImportOptions
from playground.models.sources import find_models
from playground.runtime import paths
from tests.serving import Server

GENERAL = ("general", "general-xl")  # One bundled model of each architecture.
PARTS = (
    "speed",
    "bundled",
    "overheads",
    "latency",
    "features",
    "start",
    "accuracy",
    "avx2",
    "sizes",
    "kinds",
    "files",
)


@click.command(help=__doc__)
@click.argument("checkpoint", required=False)
@click.option("--text", type=click.File(encoding="utf-8-sig"), help="Text to check accuracy on.")
@click.option("--only", type=click.Choice(PARTS), multiple=True)
@click.option("--rounds", default=5)
def main(checkpoint, text, only, rounds):
    parts, table = only or PARTS, Table()
    with tempfile.TemporaryDirectory() as temporary_directory:
        standard, imported = _create_standard_models(checkpoint, Path(temporary_directory))
        with Server(*(directory.path for directory in standard)) as server:
            if "speed" in parts:
                contenders = {directory.name: peers.build(directory) for directory in standard}
                for directory in standard:
                    _compare_with_peers(
                        table,
                        functools.partial(Http, server),
                        directory,
                        contenders[directory.name],
                        rounds,
                    )
                speed.measure_blend(table, server, contenders, rounds)
            for directory in standard:
                if "overheads" in parts:
                    speed.measure_overheads(table, server, directory, rounds)
                if "latency" in parts:
                    latency.measure_prefix_cache(table, server, directory, rounds)
                    latency.measure_long_history(table, server, directory, rounds)
                    latency.measure_interference(table, server, directory)
                if "features" in parts:
                    features.measure_features(table, server, directory, rounds)
                if "avx2" in parts and platform.machine() in ("x86_64", "AMD64"):
                    latency.measure_avx2(table, server, directory, rounds)
            if "latency" in parts:
                latency.measure_idle_cpu(table, server)
        if "overheads" in parts:
            measure_http_overhead(table, rounds)
        for directory in standard if "start" in parts else []:
            latency.measure_startup(
                table, directory.name, checkpoint if directory is imported else directory.path
            )
        bundled = find_models(
            [str(paths.BUNDLED_MODELS / name) for name in GENERAL], ImportOptions()
        )
        if "accuracy" in parts:
            passage = text.read() if text else ""
            for directory in [imported, *bundled] if imported else bundled:
                accuracy.measure_accuracy(table, directory, passage)
        for directory in bundled if "features" in parts else []:
            with Server(directory.path) as server:
                features.measure_features(table, server, directory, rounds)
        for directory in bundled if "bundled" in parts else []:
            with playground.load(directory.path) as loaded:
                connect = functools.partial(InProcess, loaded)
                _compare_with_peers(table, connect, directory, peers.build(directory), rounds)
        for name in ("other-lstm", "other-xl") if "sizes" in parts else []:
            directory = subjects.create_untrained_model(
                name, standard[0].tokenizer, Path(temporary_directory)
            )
            with Server(directory.path) as server:
                _compare_with_peers(
                    table,
                    functools.partial(Http, server),
                    directory,
                    peers.build(directory),
                    rounds,
                )
        if "kinds" in parts:
            _measure_word_and_qrnn_models(table, Path(temporary_directory), rounds)
    if "files" in parts:
        measure_oversized_files(table)
    table.exit_with_status()


def _compare_with_peers(table, connect, directory, contenders, rounds):
    speed.measure_generation(table, connect, directory, contenders, rounds)
    speed.measure_prefill(table, connect, directory, contenders, rounds)


def _measure_word_and_qrnn_models(table, temporary_directory, rounds):
    tokenizers = {
        "words": subjects.create_word_tokenizer(),
        "qrnn": subjects.create_tokenizer(15_000),
    }
    for name, tokenizer in tokenizers.items():
        directory = subjects.create_untrained_model(name, tokenizer, temporary_directory)
        with Server(directory.path) as server:
            speed.measure_generation(
                table, functools.partial(Http, server), directory, peers.build(directory), rounds
            )


def _create_standard_models(checkpoint, temporary_directory):
    """Return a model of each architecture, and the imported `checkpoint`, which replaces one."""
    models = {}
    if checkpoint:
        (directory,) = find_models([checkpoint], ImportOptions())
        name = "lstm" if isinstance(directory.manifest.network, LstmConfig) else "xl"
        write_directory(
            temporary_directory / name,
            directory.manifest,
            directory.read_tensors(),
            directory.tokenizer,
        )
        models[name] = ModelDirectory.open(temporary_directory / name)
    imported = next(iter(models.values()), None)
    tokenizer = imported.tokenizer if imported else subjects.create_tokenizer()
    return [
        models.get(name) or subjects.create_untrained_model(name, tokenizer, temporary_directory)
        for name in ("lstm", "xl")
    ], imported


main()
