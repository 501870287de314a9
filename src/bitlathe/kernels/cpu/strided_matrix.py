"""A matrix with any strides, as generated code finds it."""

from dataclasses import dataclass

from bitlathe.jit.values import Index, Pointer, Value


@dataclass(frozen=True)
class StridedMatrix:
    """Strides count elements. Past its last row and column it reads as zeros."""

    start: Pointer
    rows: Value
    columns: Value
    row_stride: Value
    column_stride: Value

    def at(self, row: Index, column: Index) -> Pointer:
        return self.start + self.row_stride * row + self.column_stride * column

    def from_corner(self, row: Index, column: Index) -> "StridedMatrix":
        rest = self.rows - row, self.columns - column
        return StridedMatrix(self.at(row, column), *rest, self.row_stride, self.column_stride)

    def transposed(self) -> "StridedMatrix":
        strides = self.column_stride, self.row_stride
        return StridedMatrix(self.start, self.columns, self.rows, *strides)

    def load(self, height: int, width: int) -> list[Value]:
        """The top left corner, a vector for each row. Edges and odd strides go by the stack."""
        v, type = self.start.builder, self.start.type
        buffer = v.stack(type, height * width)
        direct = self.column_stride.equals(1) & (self.rows >= height) & (self.columns >= width)
        with v.when(~direct):
            buffer.store(v.constant(0, type, height * width))
            with v.loop(v.minimum(self.rows, height)) as row:
                line, is_dense = buffer + row * width, self.column_stride.equals(1)
                with v.when(is_dense):
                    line.store(self.at(row, 0).load(width, count=self.columns))
                with v.when(~is_dense), v.loop(v.minimum(self.columns, width)) as column:
                    (line + column).store(self.at(row, column).load())
        start = v.pointer(v.select(direct, self.start.address, buffer.address), type)
        stride = v.select(direct, self.row_stride, width)
        return [(start + stride * row).load(width) for row in range(height)]
