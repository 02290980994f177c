"""The warp-level instructions as TIR calls, each of a small device function that holds its PTX."""

from tvm import tirx
from tvm.script import tirx as T

from tuner.intrinsics.mma import ACCUMULATOR_SLOTS, ASYNC_COPIES, TRANSPOSING_BYTES_OF_A, Index, Ldmatrix, Mma

_C_TYPES = {
    "void": "void",
    "handle": "void*",
    "uint32": "unsigned",
    "uint64": "unsigned long long",
    "float32": "float",
    "int32": "int",
    "int64": "long long",
}
_CONSTRAINTS = {"uint32": "r", "uint64": "l", "float32": "f", "int32": "r"}  # of an asm operand


def device_call(
    name: str, parameters: str, body: list[str], *arguments: object, returns: str = "void"
) -> tirx.Expr:
    lines = "".join(f"  {line}\n" for line in body)
    source = f"\n__forceinline__ __device__ {_C_TYPES[returns]} {name}({parameters}) {{\n{lines}}}\n"
    return T.cuda.func_call(name, *arguments, source_code=source, return_type=returns)


def shared_address(element: tirx.Expr, moving_bytes: Index, constant_bytes: int) -> tirx.Expr:
    pointer = tirx.address_of(element)
    return _address(
        "shared_address", "uint32", "__cvta_generic_to_shared", pointer, moving_bytes, constant_bytes
    )


def global_address(pointer: tirx.Expr, moving_bytes: Index, constant_bytes: Index) -> tirx.Expr:
    return _address("global_address", "uint64", "(unsigned long long)", pointer, moving_bytes, constant_bytes)


def pointer_to(address: tirx.Expr) -> tirx.Expr:
    return device_call(
        "pointer_to", "long long address", ["return (void*)address;"], address, returns="handle"
    )


def concealed(value: tirx.Expr) -> tirx.Expr:
    """The same int64, of which the compiler then knows nothing."""
    body = ['asm("" : "+l"(value));', "return value;"]
    return device_call("concealed", "long long value", body, value, returns="int64")


def _address(name: str, dtype: str, conversion: str, pointer: tirx.Expr, *offsets: Index) -> tirx.Expr:
    """The pointer plus an offset that changes in the main loop, plus one that is constant.

    The empty asm statements keep the compiler from reassociating the sum. The first term then stays out
    of the loop, and accesses that differ only in the last share a register.
    """
    pin = f'asm("" : "+{_CONSTRAINTS[dtype]}"(address));'
    body = [
        f"{_C_TYPES[dtype]} address = {conversion}(pointer);",
        pin,
        "address += moving;",
        pin,
        "return address + constant;",
    ]
    parameters = "const void* pointer, long long moving, long long constant"
    wide = (tirx.const(offset, "int64") if isinstance(offset, int) else offset for offset in offsets)
    return device_call(name, parameters, body, pointer, *wide, returns=dtype)


def copy_to_shared(size_bytes: int, target: tirx.Expr, source: tirx.Expr, inside: tirx.Expr) -> tirx.Stmt:
    """Asynchronous, so of 4 bytes at least. Where not `inside`, nothing is read and zeros are written."""
    body = [
        'asm volatile("{ .reg .pred outside; setp.eq.b32 outside, %2, 0; "',
        f'  "{ASYNC_COPIES[size_bytes]}.shared.global.L2::128B [%0], [%1], {size_bytes}, outside; "',
        '  "}" :: "r"(target), "l"(source), "r"((int)inside));',
    ]
    parameters = "unsigned target, unsigned long long source, bool inside"
    return tirx.Evaluate(device_call(f"copy_{size_bytes}_bytes", parameters, body, target, source, inside))


def load_from_global(size_bytes: int, source: tirx.Expr, inside: tirx.Expr) -> tirx.Expr:
    """Zero where not `inside`. Written in C, each load would get a branch and could not overlap the next."""
    body = [
        "unsigned value;",
        'asm volatile("{ .reg .pred outside; setp.eq.b32 outside, %2, 0; mov.b32 %0, 0; "',
        f'  "@!outside ld.global.u{8 * size_bytes} %0, [%1]; "',
        '  "}" : "=r"(value) : "l"(source), "r"((int)inside));',
        "return value;",
    ]
    parameters = "unsigned long long source, bool inside"
    return device_call(f"load_{size_bytes}_bytes", parameters, body, source, inside, returns="uint32")


def store_to_shared(size_bytes: int, target: tirx.Expr, value: tirx.Expr) -> tirx.Stmt:
    body = [f'asm volatile("st.shared.u{8 * size_bytes} [%0], %1;" :: "r"(target), "r"(value));']
    parameters = "unsigned target, unsigned value"
    return tirx.Evaluate(device_call(f"store_{size_bytes}_bytes_shared", parameters, body, target, value))


def _fence(name: str, *instructions: str) -> tirx.Stmt:
    return tirx.Evaluate(
        device_call(name, "", [f'asm volatile("{text};" ::: "memory");' for text in instructions])
    )


def commit_copies() -> tirx.Stmt:
    return _fence("commit_copies", "cp.async.commit_group")


def await_copies(pending: int) -> tirx.Stmt:
    """Wait until all but the last `pending` groups of every thread of the block have landed."""
    return _fence(f"await_copies_{pending}", f"cp.async.wait_group {pending}", "bar.sync 0")


def await_predecessor() -> tirx.Stmt:
    """Hopper's: waits for the kernel before, and lets the next start setting up."""
    return _fence("await_predecessor", "griddepcontrol.wait", "griddepcontrol.launch_dependents")


def sync_warp() -> tirx.Stmt:
    return _fence("sync_warp", "bar.warp.sync -1")


def load_matrices(row: Ldmatrix, low: tirx.Expr, high: tirx.Expr, sources: list[tirx.Expr]) -> tirx.Expr:
    """Fills the first half of its registers from the element `low` on, and the rest from `high` on."""
    count = row.matrices
    results = [f"r[{index}]" for index in range(count)]
    if row.by_words:
        names = [f"source{index}" for index in range(count)]
        reads = [
            f'asm volatile("ld.shared.b32 %0, [%1];" : "=r"({result}) : "r"({name}));'
            for result, name in zip(results, names, strict=True)
        ]
    else:
        names, outputs = ["source"], ", ".join(f'"=r"({result})' for result in results)
        reads = [
            f'asm volatile("{row.spelling} {_places(0, count)}, [%{count}];"',
            f'  : {outputs} : "r"(source));',
        ]
    if row.rounds_to_tf32:
        reads += [
            f'asm("cvt.rna.tf32.f32 %0, %1;" : "=r"({r}) : "f"(__uint_as_float({r})));' for r in results
        ]
    if row.splits_bytes:
        even, odd = "0x6420", "0x7531"
        order = [(at, picks) for picks in (even, odd) for at in (0, 2)]
        order = sorted(order) if row == TRANSPOSING_BYTES_OF_A else order  # A's registers go along M first
        results = [f"__byte_perm(r[{at}], r[{at + 1}], {picks})" for at, picks in order]
    targets = [f"((unsigned*){pair})[{index}]" for pair in ("low", "high") for index in range(count // 2)]
    body = [
        f"unsigned r[{count}];",
        *reads,
        *(f"{target} = {result};" for target, result in zip(targets, results, strict=True)),
    ]
    parameters = ", ".join(("void* low", "void* high", *(f"unsigned {name}" for name in names)))
    return device_call(row.name, parameters, body, *map(tirx.address_of, (low, high, *sources)))


def multiply_add(row: Mma, promotes: bool, a: tirx.Expr, b: tirx.Expr, c: tirx.Expr) -> tirx.Expr:
    """Each argument is the first element of a fragment. Float16 sums lie in pairs in C's first two slots."""
    dtype = "float32" if row.accumulator == "float16" else row.accumulator
    body, sums, constraint = (
        ["const unsigned *a = (const unsigned*)left, *b = (const unsigned*)right;"],
        "c",
        _CONSTRAINTS[dtype],
    )
    if row.accumulator == "float16":
        body.append("unsigned* pairs = (unsigned*)c;")
        sums, constraint = "pairs", "r"
    if promotes:
        body.append(f"float fresh[{ACCUMULATOR_SLOTS}] = {{}};")
        sums = "fresh"
    for issue in row.issues:
        outputs = [f'"+{constraint}"({sums}[{at}])' for at in issue.sums]
        inputs = [*(f'"r"(a[{at}])' for at in issue.a), *(f'"r"(b[{at}])' for at in issue.b)]
        total, left = _places(0, len(outputs)), _places(len(outputs), len(issue.a))
        right = _places(len(outputs) + len(issue.a), len(issue.b))
        body += [
            f'asm volatile("{row.spelling} "',
            f'  "{total}, {left}, {right}, {total};"',
            f"  : {', '.join(outputs)}",
            f"  : {', '.join(inputs)});",
        ]
    if promotes:
        body += [f"c[{slot}] += fresh[{slot}];" for slot in range(ACCUMULATOR_SLOTS)]
    parameters = f"const void* left, const void* right, {_C_TYPES[dtype]}* c"
    return device_call(f"mma_{row.ptx_types[0]}", parameters, body, *map(tirx.address_of, (a, b, c)))


def _places(first: int, count: int) -> str:
    """A vector of an asm statement's operands."""
    return f"{{{', '.join(f'%{index}' for index in range(first, first + count))}}}"
