"""The parameters of `finetune`."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from plait.fields import Params, Where

Kind = Literal["text_classification", "causal_lm", "image_classification"]


class Lora(Params):
    r: int = Field(8, ge=1, le=4096, description="The rank of each layer's update.")
    alpha: float | None = Field(None, gt=0, description="By default twice the rank.")
    dropout: float = Field(0, ge=0, lt=1)
    target_modules: list[str] | None = Field(
        None, min_length=1, description="By default all linear layers but the head."
    )


class FinetuneParams(Params):
    model: str = Field(
        min_length=1, max_length=1000, description="A folder at each site, or a name on the hub."
    )
    revision: str | None = Field(
        None, pattern=r"^\w[\w.-]{0,99}$", description="A branch, tag or commit on the hub."
    )
    task: Kind
    text: str = Field("text", description="The column of texts.")
    label: str | None = Field(
        None, description="The column of classes: `label`, or for images `folder`."
    )
    lora: bool | Annotated[int, Field(ge=1, le=4096)] | Lora | None = Field(
        False, description="Train only a LoRA adapter and the head: true, a rank, or settings."
    )
    rounds: int = Field(10, ge=1, le=1_000_000)
    local_steps: int = Field(20, ge=1, description="Each site's steps in a round.")
    batch_size: int = Field(16, ge=1, description="The rows in one of a site's steps.")
    learning_rate: float | None = Field(None, gt=0, description="5e-5, or with LoRA 5e-4.")
    strategy: Literal["fedavg", "fedprox", "diloco"] = "fedavg"
    mu: float = Field(0.01, ge=0, description="The strength of fedprox's pull.")
    outer_lr: float = Field(0.7, gt=0, description="The size of diloco's step.")
    outer_momentum: float = Field(0.9, ge=0, lt=1, description="The momentum of diloco's step.")
    compress: bool = Field(False, description="Send updates as 8-bit integers.")
    validation: float = Field(0.1, ge=0, le=0.5, description="The share of rows kept for scoring.")
    max_length: int = Field(256, ge=2, description="Longer texts are cut to so many tokens.")
    image_size: int | None = Field(
        None, ge=8, le=4096, description="The side of an image in pixels; by default the model's."
    )
    save_base: bool | None = Field(
        None, description="With LoRA, save the base model too. By default for a classifier."
    )
    where: Where = None

    @model_validator(mode="after")
    def _fit_together(self) -> Self:
        if self.task == "causal_lm" and self.label is not None:
            raise ValueError("`causal_lm` predicts the text itself, and takes no `label`")
        if self.task == "text_classification" and self.label_column == self.text:
            raise ValueError("`label` and `text` are the same column")
        if self.task != "image_classification" and self.image_size:
            raise ValueError("`image_size` needs `task: image_classification`")
        return self

    @property
    def label_column(self) -> str:
        return self.label or ("folder" if self.task == "image_classification" else "label")

    @property
    def adapter(self) -> Lora | None:
        if not self.lora or isinstance(self.lora, Lora):
            return self.lora or None
        return Lora.model_validate({} if self.lora is True else {"r": self.lora})

    @property
    def fixed(self) -> dict[str, Any]:
        """The settings that a resume cannot change."""
        names = {"model", "task", "text", "validation", "max_length", "image_size", "save_base"}
        adapter = self.adapter and self.adapter.model_dump()
        return self.model_dump(include=names) | {"label": self.label_column, "lora": adapter}
