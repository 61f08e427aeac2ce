"""Conventions of naming. They count only where no definition and no caller says otherwise."""

from __future__ import annotations

import re

from torchmend_codemods.analysis.ir import ANY, Kind, Op, identity

_TENSOR = re.compile(
    r"(?:.*_)?(?:p|w|(?<=_)b|param(?:eter)?|weight|bias|grad(?:ient)?|tensor|loss|logits?|l?probs?|hidden"
    r"|mask|scores|outputs|labels|preds?|embedding|embeds)\d*|(?:loss|param|grad|weight|tensor)_\w+"
    r"|(?:output|target|targets|label|inputs?|err[DG]\w*)"
)
_BATCH = re.compile(r"(?:.*_)?(?:input|output|target|label)s?")
_TENSORS = re.compile(r"(?:.*_)?(?:param(?:eter)?|weight|biase|grad|tensor|buffer)s(?:_list)?")
_ABOUT_TENSORS = re.compile(
    r"_(?:scaler?|size|names?|fn|func|type|groups?|ids?|idx|dim|shape|decay)$"
)
_NUMBER = re.compile(
    r"(?:.*_)?(?:lr|eps(?:ilon)?|tau|decay|momentum|rate|alpha|beta\d?|gamma|polyak|rho|m|wd"
    r"|step_?size|clip\w*|clamp\w*|limit|bound|threshold|std|sigma|scale|correction\d?|power)"
)
_OPTIONS = re.compile(r"(?:.*_)?(?:args|cfg|config|conf|opts?|options|hparams|flags)", re.I)
_SCALAR = re.compile(r"(?:.*_)?(?:loss|cost|err(?:or|[DG])?|nll|kld?|acc)(?:_.*|\d*|[A-Z].*)", re.I)
_MODEL = re.compile(
    r"self|.*(?:model|module|net(?:work)?\w{0,2}|layer|block|cell|coder|head|rnn|lstm|gru|critic|actor"
    r"|policy|generator|discriminator|criterion|teacher|student|forward\w*|loss\w*)|[DG]",
    re.I,
)
_DEVICE = re.compile(r"device|^dev$|cuda|cpu|gpu|rank", re.I)
_DTYPE = re.compile(r"type|precision|Tensor$")
_ELSEWHERE = re.compile(r"offload|reload|cpu|pin(?:ned)?_|host|fp16|fp32|half", re.I)


def name_of(op: Op) -> str:
    """The attribute or key that an expression ends in, or its variable, or else what it calls."""
    op = identity(op)
    is_computed = op.kind is Kind.ATTRIBUTE and op.name == ANY
    if op.kind in (Kind.ATTRIBUTE, Kind.FREE, Kind.PARAMETER, Kind.CONSTANT) and not is_computed:
        return op.name
    if op.kind is Kind.ITEM and op.name.isidentifier():
        return op.name
    if variables := op.function.body.variables.get(op):
        return variables[0]
    if op.kind is Kind.ITEM:
        return name_of(op.args[0])
    return op.args[0].name if op.kind is Kind.CALL else ""


def suggests_tensor(name: str) -> bool:
    return bool(_TENSOR.fullmatch(name)) and not _ABOUT_TENSORS.search(name)


def suggests_tensors(name: str) -> bool:
    """Whether it is the name of a collection of them."""
    return bool(_TENSORS.fullmatch(name))


def suggests_batch(name: str) -> bool:
    return bool(_BATCH.fullmatch(name))


def suggests_number(name: str) -> bool:
    return bool(_NUMBER.fullmatch(name.lower()))


def suggests_options(name: str) -> bool:
    return bool(_OPTIONS.fullmatch(name))


def suggests_configuration(name: str) -> bool:
    """Like `suggests_options`, without `opt`, which may be an optimizer, and `args`, a tuple."""
    return suggests_options(name) and not name.endswith(("opt", "opts", "args"))


def suggests_scalar(name: str) -> bool:
    return bool(_SCALAR.fullmatch(name))


def suggests_model(name: str) -> bool:
    return bool(_MODEL.fullmatch(name))


def suggests_device(name: str) -> bool:
    return bool(_DEVICE.search(name))


def suggests_dtype(name: str) -> bool:
    return bool(_DTYPE.search(name))


def suggests_elsewhere(name: str) -> bool:
    """Whether the name is that of a copy on another device, or in another precision."""
    return bool(_ELSEWHERE.search(name))
