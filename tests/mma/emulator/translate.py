"""Generated CUDA → C++ for the emulator. Only the inline PTX is rewritten; the rest compiles as it is."""

import re

_ASM = re.compile(r'\basm(?: volatile)?\(((?:\s*"[^"]*")+)(.*?)\);$', re.DOTALL | re.MULTILINE)
_OPERAND = re.compile(r'"[=+]?[rlf]"\(((?:[^()]|\([^()]*\))*)\)')
_KERNEL = re.compile(r"__global__ void __launch_bounds__\(\d+\) (\w+)\((.*)\) \{")
_FOUR = r"\{(%\d), (%\d), (%\d), (%\d)\}"
_MMA_TYPES = r"k(?:16\.row\.col\.f32\.(b?f16)\.\1\.f32|32\.row\.col\.s32\.(s8)\.s8\.s32)"

_STATEMENTS = {
    r"\.reg \.pred (\w+)": r"bool \1",
    r"\.reg \.b32 (\w+)": r"unsigned \1",
    r"setp\.eq\.b32 (\w+), (%\d), 0": r"\1 = \2 == 0",
    r"mov\.b32 (\w+), 0": r"\1 = 0",
    r"@(!\w+) ld\.global\.u(8|16) (\w+), \[(%\d)\]": r"if (\1) \3 = load_global(\4, \2 / 8)",
    r"st\.shared\.u(8|16) \[(%\d)\], (\w+)": r"store_shared(\2, \3, \1 / 8)",
    r"cp\.async\.c[ag]\.shared\.global\.L2::128B \[(%\d)\], \[(%\d)\], (\d+), (\w+)": (
        r"copy_async(\1, \2, \3, \4)"
    ),
    r"cp\.async\.commit_group": "commit_group()",
    r"cp\.async\.wait_group (\d+)": r"wait_group(\1)",
    r"griddepcontrol\.(?:wait|launch_dependents)": "",
    r"bar\.sync 0": "block_barrier()",
    r"bar\.warp\.sync -1": "warp_barrier()",
    rf"ldmatrix\.sync\.aligned\.m8n8\.x4\.shared\.b16 {_FOUR}, \[(%\d)\]": (
        r"warp_ldmatrix(false, &\1, &\2, &\3, &\4, \5)"
    ),
    rf"ldmatrix\.sync\.aligned\.m8n8\.x4\.trans\.shared\.b16 {_FOUR}, \[(%\d)\]": (
        r"warp_ldmatrix(true, &\1, &\2, &\3, &\4, \5)"
    ),
    rf"mma\.sync\.aligned\.m16n8{_MMA_TYPES} {_FOUR}, {_FOUR}, \{{(%\d), (%\d)\}}, \{{\3, \4, \5, \6\}}": (
        r"warp_mma(Type::\1\2, &\3, &\4, &\5, &\6, \7, \8, \9, \10, \11, \12)"
    ),
}


def to_cpp(cuda):
    """Each kernel `name` gets an entry `run_name`, which takes its arguments as an array."""
    functions = cuda[cuda.index("\n__forceinline__ __device__") :]
    entries = [_entry(*match.groups()) for match in _KERNEL.finditer(functions)]
    return "\n".join(['#include "device.h"', _ASM.sub(_asm, functions), *entries])


def _asm(match):
    text = "".join(re.findall(r'"([^"]*)"', match[1])).strip().removeprefix("{ ").removesuffix(" }")
    operands = _OPERAND.findall(match[2])
    code = "".join(f"{_statement(part.strip())}; " for part in text.split(";") if part.strip())
    return "{ " + re.sub(r"%(\d)", lambda number: f"({operands[int(number[1])]})", code) + "}"


def _statement(ptx):
    for pattern, template in _STATEMENTS.items():
        if match := re.fullmatch(pattern, ptx):
            return match.expand(template)
    raise ValueError(f"the emulator does not know {ptx!r}")


def _entry(name, parameters):
    types = [parameter.rsplit(" ", 1)[0] for parameter in parameters.split(", ")]
    arguments = ", ".join(f"({kind})arguments[{index}]" for index, kind in enumerate(types))
    head = f'extern "C" [[gnu::no_sanitize_address]] void run_{name}(const uint64_t* arguments)'
    return f"{head} {{ {name}({arguments}); }}"
