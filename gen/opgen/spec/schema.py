"""The keys of a spec file. The same model gives editors their JSON Schema."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field

_Value = str | bool | int | float | None
_Dtypes = Annotated[list[str], Field(min_length=1)]
_Base = Literal[0, 1]


class _Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)


class ExampleEntry(_Strict):
    inputs: dict[str, Any] = Field(description="Arguments by name; arrays as nested lists.")
    outputs: dict[str, Any] = Field({}, description="The expected outputs by name.")
    gradients: dict[str, Any] = Field({}, description="The expected gradients when dy is all ones.")


class TestBounds(_Strict):
    sizes: dict[str, Annotated[list[int], Field(min_length=2, max_length=2)]] = Field(
        {}, description="The lowest and highest value of a named size."
    )
    values: dict[str, Annotated[list[float], Field(min_length=2, max_length=2)]] = Field(
        {}, description="The lowest and highest value of an array's elements or of a scalar."
    )

    surrogate_gradients: list[str] = Field(
        [], description="Inputs whose `gradients:` formula is meant to differ from the true gradient."
    )


class SpecFile(_Strict):
    """An opgen operator."""

    name: str = Field(description="The name of the Python function.")
    doc: str = Field("", description="The function's docstring.")
    dtypes: _Dtypes | dict[str, _Dtypes] = Field(
        ["float16", "bfloat16", "float32", "float64"],
        description="What T may be, or a list for each of several type variables.",
    )
    mode: str | Annotated[list[str], Field(min_length=1)] | None = Field(
        None, description="A list makes a keyword argument whose default is the first entry."
    )
    index_base: _Base | Annotated[list[_Base], Field(min_length=1)] = Field(
        0, description="The index of the first row. A list makes a keyword argument."
    )
    inputs: dict[str, str] = Field(min_length=1, description="Names and types, such as `x: T[N, D]`.")
    options: dict[str, str | Annotated[list[_Value], Field(min_length=1)]] = Field(
        {}, description="Keyword-only arguments: a list of choices, or a scalar type."
    )
    outputs: dict[str, str] = Field(min_length=1, description="Names and types of the results.")
    compute: str = Field(description="NumPy-style assignments that define every output.")
    gradients: dict[str, str | int | float] = Field(
        {}, description="Formulas that replace the derived gradient of an input."
    )
    examples: list[ExampleEntry] = Field([], description="Calls with known results, for `opgen test`.")
    tests: TestBounds = Field(
        TestBounds.model_validate({}), description="Bounds on the inputs that `opgen test` makes."
    )
