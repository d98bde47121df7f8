import os
import platform
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from llvmlite import binding, ir
from numba.core.registry import cpu_target

from playground.backends.cpu.kernels import grouped_tile
from playground.backends.cpu.kernels.dot import SIMD_TARGETS, select_simd_target
from playground.backends.cpu.kernels.tile import Operands, emit_tile
from tests.backends.products import check_grouped_matmul, check_integer_matmul

X86 = platform.machine() in ("x86_64", "AMD64")


@settings(max_examples=60)
@given(st.sampled_from([8, 4]), st.integers(1, 20), st.integers(1, 900), st.integers(1, 300))
def test_matmul_is_exact_for_any_shape(pool, bits, rows, inputs, outputs):
    check_integer_matmul(pool, bits, rows, inputs, outputs, seed=inputs)


@settings(max_examples=60)
@given(
    st.sampled_from(["i1", "i2", "u1"]),
    st.integers(1, 20),
    st.integers(1, 900),
    st.integers(1, 300),
)
def test_grouped_matmul_matches_float64_at_any_size(pool, dtype, rows, inputs, outputs):
    check_grouped_matmul(pool, np.dtype(dtype), rows, inputs, outputs)


@pytest.mark.parametrize("simd_target", SIMD_TARGETS, ids=lambda simd_target: simd_target.name)
def test_simd_targets_give_identical_results(simd_target):
    if simd_target.feature not in [
        "",
        *cpu_target.target_context.codegen().magic_tuple()[2].split(","),
    ]:
        pytest.skip(f"This CPU cannot run {simd_target.name}.")
    environment = {
        "NUMBA_CPU_NAME": "x86-64" if X86 else "generic",
        "NUMBA_CPU_FEATURES": simd_target.feature,
        "PLAYGROUND_THREADS": "3",
    }
    process = subprocess.run(
        [sys.executable, "-m", "tests.backends.products"],
        env=os.environ | environment,
        cwd=Path(__file__).parents[2],
        capture_output=True,
        text=True,
    )
    assert process.stdout.strip() == simd_target.name, process.stderr


@pytest.mark.parametrize(
    ("triple", "feature", "instruction"),
    [
        ("aarch64-linux-gnu", "+dotprod", "sdot"),
        ("x86_64-linux-gnu", "+avx512vnni", "vpdpbusd"),
        ("x86_64-linux-gnu", "+avxvnni", "vpdpbusd"),
    ],
)
@pytest.mark.parametrize("weight_format", [8, 4, grouped_tile.BlockFormat(1, has_mins=True)])
def test_target_compiles_to_its_dot_instruction(triple, feature, instruction, weight_format):
    is_grouped = isinstance(weight_format, grouped_tile.BlockFormat)
    operands_type = grouped_tile.Operands if is_grouped else Operands
    word, pointer = ir.IntType(64), ir.IntType(8).as_pointer()
    argument_types = [
        word if name.endswith(("stride", "slices", "count")) else pointer
        for name in operands_type._fields
    ]
    module = ir.Module()
    module.triple = triple
    function = ir.Function(module, ir.FunctionType(ir.VoidType(), argument_types), "tile")
    builder = ir.IRBuilder(function.append_basic_block())
    emit = grouped_tile.emit_grouped_tile if is_grouped else emit_tile
    emit(
        builder, select_simd_target(feature), weight_format, word(1), operands_type(*function.args)
    )
    builder.ret_void()

    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    machine = binding.Target.from_triple(triple).create_target_machine(features=feature)
    assembly = machine.emit_assembly(binding.parse_assembly(str(module)))
    assert re.search(rf"\b{instruction}\t", assembly)
