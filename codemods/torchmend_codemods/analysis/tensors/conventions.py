"""What names say where nothing else does."""

from __future__ import annotations

import re
from functools import cache

from torchmend_codemods.analysis.tensors import values
from torchmend_codemods.analysis.tensors.values import Kind, Role, Value
from torchmend_codemods.analysis.vocabulary import words

_WORDS = re.compile(r"[A-Z]?[a-z]+|[A-Z]+")
_TENSORS = {
    **dict.fromkeys(words("param parameter weight bias"), values.PARAMETER),
    **dict.fromkeys(words("grad gradient"), values.GRADIENT),
    **dict.fromkeys(words("tensor"), values.TENSOR),
    **dict.fromkeys(words("loss logit"), Value(Kind.TENSOR, role=Role.COMPUTED)),
}
_PLURALS = {f"{word}s": value for word, value in _TENSORS.items()} | {
    "losses": _TENSORS["loss"],
    "biases": values.PARAMETER,
}
# Words that qualify the word before them, as in `grad_fp32` or `params_list`.
_QUALIFIERS = words("fp bf flat partition partitions shard accum copy list group groups")
_SCALARS = words("lr eps epsilon tau decay momentum rate")
_NETWORKS = words("model net network")
_VERBS = words("add build convert create get init load make prepare register remove setup wrap")
_SETTINGS = words("""
    device dtype size dim shape name key prefix path dir idx index id rank len length numel offset
    config cfg mode
""")
_INTEGERS = words("ids tokens labels lengths indices idx")
_DATA_WORDS = words("collate collater collator dataset preprocess tokenizer")
_OPTIONS = words("args cfg config opt opts options hparams flags")
_FORWARD_INPUTS = words("""
    x y h input inputs output outputs target targets label labels mask hidden states features
    tokens lengths ids pred
""")


def split(name: str) -> list[str]:
    return [word.lower() for word in _WORDS.findall(name)]


@cache
def named(name: str) -> Value:
    """What a variable or attribute of this name conventionally holds in PyTorch code."""
    parts = split(name)
    if parts == ["p"] or parts[1:][-1:] == ["w"]:
        return values.PARAMETER
    if not parts or parts[-1] in _SCALARS or parts[-2:] == ["step", "size"]:
        return values.SCALAR if parts else values.UNKNOWN
    if parts[-1] in _OPTIONS and name != "opt":
        return values.OTHER
    many = False
    while len(parts) > 1 and parts[-1] in _QUALIFIERS:
        many |= parts.pop() in ("list", "group", "groups", "partitions")
    word = parts[-1]
    if word in _NETWORKS:
        return values.NETWORK
    if word == "logits":
        return _TENSORS["logit"]
    if word in _PLURALS:
        return values.sequence(_PLURALS[word])
    found = _TENSORS.get(word, values.UNKNOWN)
    return values.sequence(found) if many and word in _TENSORS else found


def may_name_layer(name: str) -> bool:
    """Whether something that is called by this name is a network, not a function about one."""
    return named(name) is values.NETWORK and split(name)[0] not in _VERBS


def is_setting(name: str) -> bool:
    """Whether a parameter of this name is not worth following to its callers."""
    return any(word in _SETTINGS for word in split(name)[-1:])


def is_forward_input(name: str) -> bool:
    return any(word in _FORWARD_INPUTS for word in split(name)[-1:])


def prepares_data(name: str) -> bool:
    """Whether a class or function of this name loads or preprocesses, where no gradient flows."""
    parts = split(name)
    return not _DATA_WORDS.isdisjoint(parts) or parts[-2:] == ["image", "processor"]


def holds_integers(name: str) -> bool:
    return any(word in _INTEGERS for word in split(name)[-1:])


def is_loss(name: str) -> bool:
    return any(word.startswith(("loss", "err", "cost", "criterion")) for word in split(name))


def is_hook(name: str) -> bool:
    parts = split(name)
    return parts[-1:] == ["hook"] and parts[0] not in _VERBS
