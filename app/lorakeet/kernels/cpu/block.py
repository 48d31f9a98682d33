"""The one matrix product, under the base weights, the adapters' factors and both halves of attention.

    out[rows, panels * PANEL] (+)= x[rows, depth] @ matrix[depth, panels * PANEL]        for a few rows

Its sums stay in vector registers from the first depth to the last. No loop that a compiler vectorizes by itself does
that, so it is written in LLVM's vectors of PANEL lanes, which the compiler fits to AVX2, AVX-512 or NEON.
"""

from collections.abc import Callable
from functools import cache, partial, reduce
from itertools import product
from typing import Any, NamedTuple

from llvmlite import ir
from numba import config, types
from numba.core import cgutils, codegen

from lorakeet.kernels.cpu.native import Bytes, Floats, Ints, compiled, instruction
from lorakeet.kernels.cpu.numerics import Form
from lorakeet.kernels.layout import PAGE, PANEL

_FEATURES = (config.CPU_FEATURES or codegen.get_host_cpu_features()).split(",")
FASTEST_BFLOAT16 = Form.INT16 if "+avx2" in _FEATURES else Form.BFLOAT16


class Tuning(NamedTuple):
    fitting: tuple[int, ...]  # for 1, 2, ... rows, the panels whose sums fit in the registers
    streams: tuple[int, ...]  # and those to take from memory at once: Zen 3 is fastest with several, Zen 5 with one
    ahead_bytes: int  # how far all streams together prefetch
    busy_sums: int  # so many independent ones keep the multipliers from waiting


AVX512 = Tuning((4, 4, 4, 4, 2, 2, 2, 2), (1, 1, 1, 1, 2, 2, 2, 2), 4096, 8)
NARROWER = Tuning((4, 2, 1, 1, 1, 1), (4, 2, 1, 1, 1, 1), 1024, 4)
FITTING, STREAMS, AHEAD_BYTES, BUSY_SUMS = AVX512 if "+avx512f" in _FEATURES else NARROWER
BLOCK_ROWS, MOST_PANELS = len(FITTING), FITTING[0]

I8, I16, I32, I64 = (ir.IntType(bits) for bits in (8, 16, 32, 64))
LANES, WORDS = ir.VectorType(ir.FloatType(), PANEL), ir.VectorType(I32, PANEL)
HALF_PANEL = PANEL // 2
# How a matrix lies: in one piece; as keys do, with a page for each panel; as values do, with one for every PAGE depths.
WHOLE, PAGE_A_PANEL, PAGES_OF_DEPTHS = range(3)
EVEN_UP, TOP_HALVES = WORDS([16] * HALF_PANEL + [0] * HALF_PANEL), WORDS([-1 << 16] * PANEL)


@cache
def block_function(form: Form) -> Any:
    code = int(form)

    def multiply_block(
        out: Floats,
        out_stride: int,
        out_panel_stride: int,
        x: Floats,  # in the integer forms, each 32 bits hold a pair
        x_stride: int,
        rows: int,  # 1 to BLOCK_ROWS
        matrix: Bytes,
        step_bytes: int,  # from one depth, or pair of depths, to the next
        steps: int,
        panel_bytes: int,
        panels: int,
        accumulate: bool,
        ahead: Bytes,  # what to prefetch meanwhile, in panels as far apart as the matrix's,
        ahead_bytes: int,  # and how much of each at a step
        aside: Bytes,  # a second thing to prefetch, in one run
        aside_bytes: int,
    ) -> None:
        common = (out, out_stride, out_panel_stride, x, x_stride, rows, matrix, step_bytes, steps, panel_bytes, panels)
        _emit_block(code, WHOLE, (*common, accumulate, ahead, ahead_bytes, aside, aside_bytes))

    multiply_block.__qualname__ += form.name  # cached forms would otherwise share a symbol
    return compiled(multiply_block)


@cache
def paged_function(form: Form, layout: int) -> Any:
    """The same for a matrix in the KV cache."""
    code = int(form)

    def multiply_paged(
        out: Floats,
        out_stride: int,
        x: Floats,
        x_stride: int,
        rows: int,
        cache: Bytes,
        step_bytes: int,
        steps: int,
        panel_bytes: int,  # within a page
        panels: int,
        pages: Ints,
        page_bytes: int,
        ahead: Bytes,  # the page to prefetch after the last
    ) -> None:
        common = (out, out_stride, PANEL, x, x_stride, rows, cache, step_bytes, steps, panel_bytes, panels)
        _emit_block(code, layout, (*common, 0, ahead, step_bytes, pages, page_bytes))

    multiply_paged.__qualname__ += f"{form.name}{layout}"
    return compiled(multiply_paged)


@instruction
def _emit_block(_: Any, form: Any, layout: Any, arguments: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        writer = _BlockWriter if layout.literal_value == WHOLE else _PagedWriter
        unpacked = cgutils.unpack_tuple(builder, values[2])
        writer(builder, Form(form.literal_value), layout.literal_value, unpacked).write()

    known = all(isinstance(each, types.IntegerLiteral) for each in (form, layout))
    return (types.void(form, layout, arguments), emit) if known else None


class _Stretch(NamedTuple):
    """Depths that follow each other in memory, with an address for each of the block's panels."""

    first: Any
    steps: Any
    weights: list[Any]
    ahead: list[Any]


class _BlockWriter:
    def __init__(self, builder: Any, form: Form, layout: int, arguments: list[Any]) -> None:
        self.b, self.form, self.layout = builder, form, layout
        self.out, self.out_stride, self.out_panel_stride, self.x, self.x_stride, self.rows, self.matrix, *rest = (
            arguments
        )
        self.step_bytes, self.steps, self.panel_bytes, self.panels, self.accumulate, *rest = rest
        self.ahead, self.ahead_bytes, *self.extras = rest
        self.sum_type = WORDS if form >= Form.INT16 else LANES

    def write(self) -> None:
        """A copy of the loops for each number of rows, since registers cannot be indexed."""
        b = self.b
        for rows, panels in enumerate(STREAMS if self.layout == WHOLE else FITTING, 1):
            with b.if_then(b.icmp_signed("==", self.rows, I64(rows))):
                whole = b.sub(self.panels, b.urem(self.panels, I64(panels)))
                self._loop(I64(0), whole, panels, partial(self._block, rows, panels))
                if panels > 1:
                    self._loop(whole, self.panels, 1, partial(self._block, rows, 1))

    def _block(self, rows: int, width: int, first_panel: Any) -> None:
        b = self.b
        panels = [b.add(first_panel, I64(panel)) for panel in range(width)]
        # With few sums, successive steps go to separate ones, so that each need not wait for the last.
        chains = -(-BUSY_SUMS // (rows * width))
        places = list(product(range(rows), range(width)))
        sums = [{at: cgutils.alloca_once_value(b, self.sum_type(None)) for at in places} for _ in range(chains)]
        xs = [self._opaque(b.gep(self.x, [b.mul(I64(row), self.x_stride)])) for row in range(rows)]

        def add(stretch: _Stretch) -> None:
            def steps_from(step: Any, count: int) -> None:
                for chain in range(count):
                    self._step(sums[chain], xs, panels, stretch, b.add(step, I64(chain)))

            whole = b.sub(stretch.steps, b.urem(stretch.steps, I64(chains)))
            self._loop(I64(0), whole, chains, lambda step: steps_from(step, chains))
            if chains > 1:
                self._loop(whole, stretch.steps, 1, lambda step: steps_from(step, 1))

        self._sweep(panels, add)
        for row, panel in places:
            total = self._total([b.load(chain[row, panel]) for chain in sums], xs[row], panels[panel])
            self._store(total, row, panels[panel])

    def _sweep(self, panels: list[Any], add: Callable[[_Stretch], None]) -> None:
        add(_Stretch(I64(0), self.steps, self._panels_of(self.matrix, panels), self._panels_of(self.ahead, panels)))

    def _step(
        self, sums: dict[tuple[int, int], Any], xs: list[Any], panels: list[Any], stretch: _Stretch, step: Any
    ) -> None:
        b, weights = self.b, []
        for start, ahead in zip(stretch.weights, stretch.ahead, strict=True):
            weights.append(self._load_weights(self._advance(start, step, self.step_bytes)))
            self._prefetch(self._advance(ahead, step, self.ahead_bytes))
        if self.layout == WHOLE:
            aside, aside_bytes = self.extras
            progress = b.add(b.mul(panels[0], self.steps), b.mul(step, I64(len(panels))))
            self._prefetch(self._advance(aside, progress, aside_bytes))
        for row, x_row in enumerate(xs):
            x = self._broadcast(x_row, b.add(stretch.first, step))
            for panel, values in enumerate(weights):
                b.store(self._multiply_add(b.load(sums[row, panel]), x, values), sums[row, panel])
        # No load may move across this. Loading early would take registers that the sums need.
        b.asm(ir.FunctionType(ir.VoidType(), []), "", "~{memory}", [], side_effect=True)

    def _load_weights(self, address: Any) -> Any:
        b = self.b

        def load(element: Any, count: int = PANEL) -> Any:
            return b.load(b.bitcast(address, ir.VectorType(element, count).as_pointer()), align=1)

        match self.form:
            case Form.FLOAT32:
                return load(ir.FloatType())
            case Form.FLOAT16:
                return b.fpext(load(ir.HalfType()), LANES)
            case Form.BFLOAT16:  # the top half of a float32. Even columns, then odd ones, so that none changes lane
                pairs = self._shuffle(load(I32, HALF_PANEL), [*range(HALF_PANEL)] * 2)
                return b.bitcast(b.and_(b.shl(pairs, EVEN_UP), TOP_HALVES), LANES)
            case Form.INT16:
                return load(I16, 2 * PANEL)
            case Form.INT8:
                return load(I8, 2 * PANEL)

    def _multiply_add(self, total: Any, x: Any, weights: Any) -> Any:
        b = self.b
        if self.sum_type is WORDS:  # the pattern that becomes pmaddwd, or vpdpwssd
            wide = ir.VectorType(I32, 2 * PANEL)
            products = b.mul(b.sext(b.bitcast(x, ir.VectorType(I16, 2 * PANEL)), wide), b.sext(weights, wide))
            even, odd = (self._shuffle(products, list(range(start, 2 * PANEL, 2))) for start in (0, 1))
            return b.add(total, b.add(even, odd))
        return self._call(f"llvm.fmuladd.v{PANEL}f32", LANES, x, weights, total)

    def _total(self, sums: list[Any], x_row: Any, panel: Any) -> Any:
        b = self.b
        if self.form is Form.BFLOAT16:
            return self._shuffle(reduce(b.fadd, sums), [lane // 2 + lane % 2 * HALF_PANEL for lane in range(PANEL)])
        if self.sum_type is LANES:
            return reduce(b.fadd, sums)
        [start] = self._panels_of(self.matrix, [panel])
        column_scales = b.bitcast(self._advance(start, self.steps, self.step_bytes), LANES.as_pointer())
        scales = b.fmul(self._broadcast(x_row, self.steps), b.load(column_scales, align=1))
        return b.fmul(b.sitofp(reduce(b.add, sums), LANES), scales)

    def _store(self, total: Any, row: int, panel: Any) -> None:
        b = self.b
        index = b.add(b.mul(I64(row), self.out_stride), b.mul(panel, self.out_panel_stride))
        address = b.bitcast(b.gep(self.out, [index]), LANES.as_pointer())
        with b.if_else(cgutils.is_true(b, self.accumulate)) as (adding, replacing):
            with adding:
                b.store(b.fadd(b.load(address, align=4), total), address, align=4)
            with replacing:
                b.store(total, address, align=4)

    def _panels_of(self, matrix: Any, panels: list[Any]) -> list[Any]:
        return [self._advance(matrix, panel, self.panel_bytes) for panel in panels]

    def _advance(self, address: Any, count: Any, size: Any) -> Any:
        return self.b.gep(address, [self.b.mul(count, size)])

    def _broadcast(self, x_row: Any, step: Any) -> Any:
        value = self.b.load(self.b.gep(x_row, [step]))
        return self._shuffle(self.b.insert_element(LANES(None), value, I32(0)), [0] * PANEL)

    def _opaque(self, pointer: Any) -> Any:
        """The same pointer in a register of its own. The compiler would work it out again at every step."""
        return self.b.asm(ir.FunctionType(pointer.type, [pointer.type]), "", "=r,0", [pointer], side_effect=False)

    def _prefetch(self, address: Any) -> None:
        reading, into_level_two, data = I32(0), I32(2), I32(1)
        self._call("llvm.prefetch.p0", ir.VoidType(), address, reading, into_level_two, data)

    def _shuffle(self, vector: Any, lanes: list[int]) -> Any:
        return self.b.shuffle_vector(vector, vector, ir.VectorType(I32, len(lanes))(lanes))

    def _call(self, name: str, result: Any, *arguments: Any) -> Any:
        function_type = ir.FunctionType(result, [argument.type for argument in arguments])
        return self.b.call(cgutils.get_or_insert_function(self.b.module, function_type, name), arguments)

    def _loop(self, start: Any, stop: Any, stride: int, body: Callable[..., None]) -> None:
        with cgutils.for_range_slice(self.b, start, stop, I64(stride)) as (index, _):
            body(index)


class _PagedWriter(_BlockWriter):
    """Follows the page table itself, so that the sums stay in their registers from one page to the next."""

    def _sweep(self, panels: list[Any], add: Callable[[_Stretch], None]) -> None:
        b = self.b
        if self.layout == PAGE_A_PANEL:
            later = [b.add(panel, I64(len(panels))) for panel in panels]
            pages, ahead = ([self._page(index, self.panels) for index in each] for each in (panels, later))
            add(_Stretch(I64(0), self.steps, pages, ahead))
            return
        count = b.udiv(b.add(self.steps, I64(PAGE - 1)), I64(PAGE))

        def add_page(index: Any) -> None:
            first = b.mul(index, I64(PAGE))
            steps = self._call("llvm.smin.i64", I64, b.sub(self.steps, first), I64(PAGE))
            page, ahead = (self._panels_of(self._page(each, count), panels) for each in (index, b.add(index, I64(1))))
            add(_Stretch(first, steps, page, ahead))

        self._loop(I64(0), count, 1, add_page)

    def _page(self, index: Any, count: Any) -> Any:
        b, (pages, page_bytes) = self.b, self.extras
        listed = b.icmp_signed("<", index, count)
        number = b.sext(b.load(b.gep(pages, [b.select(listed, index, I64(0))])), I64)
        return b.select(listed, self._advance(self.matrix, number, page_bytes), self.ahead)
