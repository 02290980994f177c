"""The warp-level instructions as TIR calls, each of a small device function that holds its PTX."""

from tvm import tirx
from tvm.script import tirx as T

from tuner.intrinsics.mma import ACCUMULATOR_SLOTS, Index, Ldmatrix, Mma

_C_TYPES = {
    "void": "void",
    "uint32": "unsigned",
    "uint64": "unsigned long long",
    "float32": "float",
    "int32": "int",
}
_CONSTRAINTS = {"uint32": "r", "uint64": "l", "float32": "f", "int32": "r"}  # of an asm operand
# cp.async moves 4, 8 or 16 bytes, and only the widest can bypass the L1.
_ASYNC_COPIES = {4: "cp.async.ca", 8: "cp.async.ca", 16: "cp.async.cg"}


def _call(
    name: str, parameters: str, body: list[str], *arguments: object, returns: str = "void"
) -> tirx.Expr:
    lines = "".join(f"  {line}\n" for line in body)
    source = f"\n__forceinline__ __device__ {_C_TYPES[returns]} {name}({parameters}) {{\n{lines}}}\n"
    return T.cuda.func_call(name, *arguments, source_code=source, return_type=returns)


def shared_address(element: tirx.Expr, moving_bytes: Index, constant_bytes: int) -> tirx.Expr:
    return _address(
        "shared_address", "uint32", "__cvta_generic_to_shared", element, moving_bytes, constant_bytes
    )


def global_address(element: tirx.Expr, moving_bytes: Index, constant_bytes: int) -> tirx.Expr:
    return _address("global_address", "uint64", "(unsigned long long)", element, moving_bytes, constant_bytes)


def _address(name: str, dtype: str, conversion: str, element: tirx.Expr, *offsets: Index) -> tirx.Expr:
    """The element's address plus an offset that changes in the main loop, plus one that is constant.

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
    return _call(name, parameters, body, tirx.address_of(element), *wide, returns=dtype)


def copy_to_shared(size_bytes: int, target: tirx.Expr, source: tirx.Expr, inside: tirx.Expr) -> tirx.Stmt:
    """Where not `inside`, nothing is read and zeros are written. Asynchronous from 4 bytes up."""
    if size_bytes in _ASYNC_COPIES:
        steps = [f"{_ASYNC_COPIES[size_bytes]}.shared.global.L2::128B [%0], [%1], {size_bytes}, outside;"]
    else:  # written in C, each load would get a branch of its own and could not overlap the next
        bits = 8 * size_bytes
        steps = [
            ".reg .b32 value; mov.b32 value, 0;",
            f"@!outside ld.global.u{bits} value, [%1];",
            f"st.shared.u{bits} [%0], value;",
        ]
    body = [
        'asm volatile("{ .reg .pred outside; setp.eq.b32 outside, %2, 0; "',
        *(f'  "{step} "' for step in steps),
        '  "}" :: "r"(target), "l"(source), "r"((int)inside));',
    ]
    parameters = "unsigned target, unsigned long long source, bool inside"
    return tirx.Evaluate(_call(f"copy_{size_bytes}_bytes", parameters, body, target, source, inside))


def _fence(name: str, *instructions: str) -> tirx.Stmt:
    return tirx.Evaluate(_call(name, "", [f'asm volatile("{text};" ::: "memory");' for text in instructions]))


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


def load_matrices(row: Ldmatrix, low: tirx.Expr, high: tirx.Expr, source: tirx.Expr) -> tirx.Expr:
    """Fills two registers from the element `low` on, and two from `high` on."""
    results = [f"r[{index}]" for index in range(4)]
    if row.splits_bytes:
        even, odd = "0x6420", "0x7531"
        results = [f"__byte_perm(r[{at}], r[{at + 1}], {picks})" for picks in (even, odd) for at in (0, 2)]
    targets = [f"((unsigned*){pair})[{index}]" for pair in ("low", "high") for index in range(2)]
    body = [
        "unsigned r[4];",
        f'asm volatile("{row.spelling} {{%0, %1, %2, %3}}, [%4];"',
        '  : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3]) : "r"(source));',
        *(f"{target} = {result};" for target, result in zip(targets, results, strict=True)),
    ]
    addresses = map(tirx.address_of, (low, high, source))
    return _call(row.name, "void* low, void* high, unsigned source", body, *addresses)


def multiply_add(row: Mma, a: tirx.Expr, b: tirx.Expr, c: tirx.Expr) -> tirx.Expr:
    """Each argument is the first element of a fragment."""
    c_type, constraint = _C_TYPES[row.accumulator], _CONSTRAINTS[row.accumulator]
    sums = ", ".join(f'"+{constraint}"(c[{slot}])' for slot in range(ACCUMULATOR_SLOTS))
    body = [
        "const unsigned *a = (const unsigned*)left, *b = (const unsigned*)right;",
        f'asm volatile("{row.spelling} "',
        '  "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"',
        f"  : {sums}",
        '  : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));',
    ]
    parameters = f"const void* left, const void* right, {c_type}* c"
    return _call(f"mma_{row.ptx_operand}", parameters, body, *map(tirx.address_of, (a, b, c)))
