"""Features that some file of the project mentions. A mention defeats a proof of their absence."""

from __future__ import annotations

import re
from enum import Enum
from itertools import chain

from torchmend_codemods.analysis.memo import memo
from torchmend_codemods.analysis.patterns import wrapped
from torchmend_codemods.analysis.project import Module, Project

_ALIAS = re.compile(r"import torch as (\w+)")
_TAKEN = re.compile(r"from (torch|numpy) import (\([^)]*|.*)")
_SEEING_PARAMETERS = r"(?:init\.\w+_|Module\.(?:register_parameter|register_buffer|__setattr__))"


def _spelled(module: str, name: str) -> str:
    """A pattern for a function of one of torch's modules, however that is imported."""
    imported = rf"{module} import (?:\([^)]*|[^\n(]*)\b{name}\b|{module} as (?P<{name}>\w+)"
    return rf"{module}\.{name}\b|{imported}[\s\S]*\b(?P={name})\.{name}\b"


class Feature(Enum):
    """Words that show the feature, and a pattern that counts in files with one of more words."""

    AUTOCAST = (
        "autocast set_autocast_enabled amp GradScaler mixed_precision Accelerator accelerate "
        "lightning pytorch_lightning Fabric deepspeed fp16 bf16 TrainingArguments fastai ignite "
        "composer MixedPrecision MixedPrecisionPolicy",
    )
    OTHER_FLOATS = (
        "bfloat16 float16 HalfTensor DoubleTensor BFloat16Tensor set_default_dtype torch_dtype "
        "set_default_tensor_type grad_dtype float8_e4m3fn float8_e5m2",
        "half double float64 getattr dtype float",
        r"\.(?:half|double)\(|torch\.(?:half|double|float64)\b|getattr\(\s*torch\s*,"
        r"|\.to\(float\)"
        # As a statement, this converts a module.
        r"|\n[ \t]*[\w.]+\.(?:to|type)\([^\n]*dtype\)\s*\n",
    )
    DEVICES = (
        "cuda xpu mps npu xla set_default_device device_map Accelerator lightning "
        "pytorch_lightning",
        "meta device",
        r"""["']meta["']|\.to\((?:[\w.]*\.)?device\b|\bdevice\s*=\s*(?!["']cpu|[\w.]+\.device\b)""",
    )
    COMPLEX = (
        "fft rfft cfloat cdouble complex complex64 complex128 view_as_complex polar stft eig 1j "
        "eigvals cmath",
    )
    MEMORY_FORMATS = ("channels_last channels_last_3d",)
    PERMUTING = (
        "transpose transpose_ permute movedim moveaxis swapaxes swapdims einsum rearrange t_ mT mH "
        "adjoint batch_first as_strided unfold rot90 linalg inverse svd qr cholesky asfortranarray "
        # These readers give another order of dimensions in memory too.
        "rollaxis loadmat get_fdata read_image decode_image pil_to_tensor PILToTensor",
        "t T H order",
        r"""\.(?:t\(|(?<!self\.)H\b|T\b)|order=["']F""",
    )
    OTHER_DEFAULTS = (
        "set_default_dtype set_default_tensor_type set_default_device",
        "device",
        r"with torch\.device\(",
    )
    CPU_AUTOCAST = ("", "autocast", r"""autocast\((?:device_type=)?["']cpu|cpu\.amp\.autocast""")
    HALF = ("float16 HalfTensor", "half", r"\.half\b")
    INPUT_HOOKS = ("register_forward_pre_hook register_module_forward_pre_hook",)
    SPARSE = (
        "to_sparse to_sparse_coo to_sparse_csr to_sparse_csc to_sparse_bsr sparse_coo sparse_csr "
        "sparse_coo_tensor sparse_csr_tensor sparse_csc_tensor sparse_mask sparse_grad SparseAdam",
        "sparse Embedding EmbeddingBag",
        r"""sparse(?:\s*=|["']\s*[:\]]\s*=?)\s*(?!\s|False)|torch\.sparse\."""
        r"""|(?<=["'])sparse["'](?!\s*[:\]])|"""
        r"nn\.Embedding\w*\((?:(?:[^(),=]+, *){6}True|[^()]*\*\*\w)",
    )
    SPARSE_PARAMETERS = ("", SPARSE[0], r"Parameter\(.*(?:to_sparse|sparse_c\w+_tensor)")
    QUANTIZING = (
        "quantize_per_tensor quantize_per_channel quantize_per_tensor_dynamic QuantStub "
        "qint8 quint8 qint32 quint4x2 quint2x4",
    )
    PASSED_MODES = ("", "inference_mode", r"torch\.inference_mode\b(?!\()")
    GRADIENT_GRAPHS = (
        "",
        "create_graph grad backward",
        r"create_graph(?!\s*=\s*False)|\.grad(?:,[\w., ]*\)?)? *[-+*/]?= *(?![ =]|None)"
        r"|backward\([^()=]*,[^()=]*,"
        # An in-place operation with more than numbers, on a gradient or on a name for one.
        r"|\.grad\.\w+_\((?![-\d.,e ]*\))"
        r"|(?<!\w)(\w+) *= *[\w.]+\.grad\s[\s\S]{0,500}?\b\1(?:\.\w+_\(| *[-+*/]=)",
    )
    TENSOR_SUBCLASSES = (
        "__torch_function__ MetaTensor monai tv_tensors",
        "Tensor",
        r"class \w+\((?:[\w.]+, *)*(?:torch\.)?Tensor\b",
    )
    # Libraries' objects that take an index, and have a `data` that takes it in another way.
    INDEXED_RECORDS = (
        "xarray csr_matrix csc_matrix coo_matrix csr_array",
        "ma UserList",
        r"\b(?:np|numpy)\.ma\b|UserList\):",
    )
    KEYED_RECORDS = ("", "UserDict", r"UserDict\):(?:(?!\nclass )[\s\S])*def __setitem__")
    SET_REDUCTION = (
        "",
        "reduction reduce",
        r"""(?<!\bself)\.reduc(?:tion|e) *=(?!=)|setattr\(.*, *["']reduc"""
        r"|\A(?=[\s\S]*setattr\()[\s\S]*reduction\W+none",
    )
    GROWING_IN_PLACE = ("unsqueeze_", "resize_ data", r"\.resize_\(1\)|\.data = .*(?:\(-?1\)|unsq)")
    GRADIENT_HOOKS = (
        "register_hook retain_grad register_prehook register_multi_grad_hook next_functions "
        "register_backward_hook register_full_backward_hook register_full_backward_pre_hook "
        "register_module_backward_hook register_module_full_backward_hook "
        "register_module_full_backward_pre_hook",
    )
    ASKED_GRADIENTS = (
        "",
        "autograd backward",
        r"\bgrad(?:\(| as )|autograd(?:\.| import .*)\b(?:grad|functional)\b"
        r"|backward\((?:[^()]|\([^()]*\))*inputs *=",
    )
    # A mode that can tell a tensor from its `data`, or has a helper that may.
    FUNCTION_MODES = (
        "",
        "TorchFunctionMode",
        r"TorchFunctionMode\):(?:(?!\n\S)[\s\S])*"
        r"(?:Parameter|requires_grad|attr\(|\bid\(|if (?!isinstance|len)\w+\(\w)",
    )
    PARAMETER_SUBCLASSES = ("", "Parameter", r"class \w+\((?:[\w.]+, *)*[\w.]*\bParameter\b")
    # A layer takes anything else for a parameter only once that is gone.
    REMOVED_PARAMETERS = ("delattr _parameters", "del", r"\bdel [\w.]+\.(?:weight|bias)\b")
    GRADIENT_DTYPES = ("grad_dtype",)
    # A hook or a patch gets the parameters that torch's layers make.
    WATCHED_BUILDING = (
        "register_module_module_registration_hook register_module_parameter_registration_hook "
        "register_module_buffer_registration_hook",
        "init register_parameter register_buffer __setattr__",
        rf"""\.{_SEEING_PARAMETERS}(?: = |["'])|init\.\w+_ = """
        r"""|(?:setattr|patch\.\w+)\((?:[\w.]*\b)(?:init,|Module, *["'](?:register|__set))""",
    )
    FORWARD_HOOKS = ("register_forward_hook register_module_forward_hook",)
    CACHED_PARAMETRIZATIONS = ("", "cached", r"\bcached(?:\(\)| as )")
    PACKING = ("pack_padded_sequence pack_sequence PackedSequence",)
    PACKED_BATCHES = ("", PACKING[0], r"collate")
    LAZY_NAMES = ("", "Lazy", r"""["']Lazy["'{%]""")
    # A tensor is told to require grad, or to forget its graph, after it was made.
    FLAGS = ("requires_grad_ detach_", "requires_grad", r"\.requires_grad *=(?!=| *False)")
    MODE_SWITCHES = ("", "set_grad_enabled", r"\n[ \t]*[\w.]*set_grad_enabled\(")
    # A layer is handed its weights, or their dtype.
    GIVEN_WEIGHTS = (
        "_weight",
        "from_pretrained dtype from_numpy",
        r"Embedding\w*\.from_pretrained|nn\.(?!Parameter)[A-Z]\w+\((?:[^()]|\([^()]*\))*dtype *="
        r"(?! *torch\.float(?:32)?\b)|\.data *= *torch\.from_numpy",
    )
    # These bring double precision, and another order in memory, without naming either.
    ARRAYS_AS_TENSORS = ("from_numpy", "numpy", r"torch\.(?:as_)?tensor\((?![-\d\[(])")
    FULL_GRAPHS = ("", "fullgraph export", r"fullgraph\s*=\s*(?!False)|torch\.export\.export\(")
    COMPILING = (
        "_dynamo",
        "compile",
        r"torch\.compile\b|\.compile\(\)|from torch import .*compile",
    )
    TRACING = (
        "trace_module",
        "trace onnx",
        _spelled("jit", "trace") + "|" + _spelled("onnx", "export"),
    )
    SCRIPTING = ("script_method ScriptModule", "script", _spelled("jit", "script"))
    FX_QUANTIZATION = ("prepare_fx prepare_qat_fx prepare_pt2e prepare_qat_pt2e",)
    SYMBOLIC_TRACING = (
        f"symbolic_trace Tracer make_fx create_feature_extractor {FX_QUANTIZATION[0]}",
    )
    FORWARD_MODE = ("forward_ad jvp jacfwd linearize", "forward", "forward-mode")
    FUNCTION_TRANSFORMS = ("functorch", "func", r"torch\.func\b|from torch import .*\bfunc\b")
    SET_IN_PLACE = (
        "",
        "inplace partial",
        r"""\b(?!self\b)\w+\.inplace\s*=\s*(?!False)|["']inplace["'][\]\s]*[,:=]\s*(?!False)"""
        r"|(?:partial|dict)\([^()]*inplace\s*=\s*(?!False)|partial\([\w.]+LU\d?, *True",
    )
    FREED_STORAGE = ("", "resize_", r"storage\(\)\.resize_\(")
    # What makes parameters share storage, where no single operation shows it.
    SHARED_STORAGE = (
        "from_pretrained share_memory share_memory_ spectral_norm weight_norm parametrize "
        "parametrizations vector_to_parameters gradient_as_bucket_view flatten_parameters "
        "FullyShardedDataParallel fully_shard ZeroRedundancyOptimizer swap_tensors data_ptr "
        "functional_call _weight from_dlpack to_dlpack tie_weights CUDAGraph "
        "attrgetter methodcaller _parameters _apply _load_from_state_dict ParameterList "
        "ParameterDict",
        "__class__ assign mmap prune locals globals load_state_dict",
        r"""\.__class__ *=(?!=)|["']assign["']|\.load_state_dict\("""
        r"(?:.*\*\*|[^,\n]+, *[^,=\n]+, *\w)|"
        r"(?:assign|mmap)\s*=\s*(?!False)|utils(?:\.| import )prune|(?:local|global)s\(\)",
    )

    def __init__(self, words: str, candidates: str = "", pattern: str = "") -> None:
        self.words, self.candidates, self.pattern = words.split(), candidates.split(), pattern


class Features:
    def __init__(self, project: Project) -> None:
        self._project = project
        self._known: dict[str, bool] = {}

    def has(self, *features: Feature) -> bool:
        """Whether any file mentions any of them."""
        for feature in features:
            if feature.name not in self._known:
                self._known[feature.name] = self._search(feature)
            if self._known[feature.name]:
                return True
        return False

    @property
    def hooks_layers(self) -> bool:
        """Whether a hook may see, or replace, what a layer gets or gives."""
        return self.has(Feature.FORWARD_HOOKS, Feature.INPUT_HOOKS)

    def _search(self, feature: Feature) -> bool:
        mentioning = self._project.mentioning
        if any(map(mentioning, feature.words)):
            return True
        files = (file for word in feature.candidates for file in mentioning(word))
        texts = (text for file in dict.fromkeys(files) for text in self._spelled_out(file))
        found = map(wrapped(feature.pattern).finditer, texts)
        return not all(map(_is_commented, chain.from_iterable(found)))

    @memo
    def _spelled_out(self, file: Module) -> tuple[str, ...]:
        """Its text with torch under that name, and the full names of what it takes from there."""
        text = file.text
        for alias in _ALIAS.findall(text):
            text = re.sub(rf"(?<![\w.]){alias}\.", "torch.", text)
        taken = ((m[1], name) for m in _TAKEN.finditer(text) for name in re.findall(r"\w+", m[2]))
        return text, "\n".join(map(".".join, taken))


def _is_commented(match: re.Match[str]) -> bool:
    """Whether it lies within a line that is only a comment."""
    before = match.string[match.string.rfind("\n", 0, match.start()) + 1 : match.start()]
    return before.lstrip().startswith("#") and "\n" not in match[0]
