"""Fast fused JAX kernels for V100 and T4 GPUs."""

from voltur import alphafold3, colabdesign, colabfold, mhc
from voltur._ops.alphafold.modules import transition, triangle_attention, triangle_multiplication
from voltur._ops.attention.dot_product import dot_product_attention
from voltur._ops.attention.morpho import morpho_attention
from voltur._ops.gemm.gated import gated_dual_proj
from voltur._ops.matmul.dot_general import dot_general
from voltur._ops.norm import layer_norm, rms_norm
from voltur._ops.paged.accept import keep_accepted
from voltur._ops.paged.append_kv import append_kv
from voltur._ops.paged.attention import paged_attention
from voltur._ops.paged.latent import append_latent, latent_attention
from voltur._ops.paged.rope_tables import rope_tables
from voltur._ops.quantized.matmul import quantized_matmul
from voltur._ops.quantized.weights import QuantizedWeights, quantize
from voltur._plan import VERSION as __version__
from voltur._rewrite.accelerate import accelerate
from voltur._rewrite.explain import explain
from voltur._rewrite.install import install
from voltur._runtime.devices import compute_capability, shared_memory_limit
from voltur._runtime.dispatch import available, library_path, register_ffi_targets
from voltur._runtime.errors import Unsupported

__all__ = [
    "QuantizedWeights",
    "Unsupported",
    "__version__",
    "accelerate",
    "alphafold3",
    "append_kv",
    "append_latent",
    "available",
    "colabdesign",
    "colabfold",
    "compute_capability",
    "dot_general",
    "dot_product_attention",
    "explain",
    "gated_dual_proj",
    "install",
    "keep_accepted",
    "latent_attention",
    "layer_norm",
    "library_path",
    "mhc",
    "morpho_attention",
    "paged_attention",
    "quantize",
    "quantized_matmul",
    "register_ffi_targets",
    "rms_norm",
    "rope_tables",
    "shared_memory_limit",
    "transition",
    "triangle_attention",
    "triangle_multiplication",
]
