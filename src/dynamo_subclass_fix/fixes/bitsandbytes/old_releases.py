"""How the releases of bitsandbytes differ inside function bodies, where no seam shows it."""

import bitsandbytes

from dynamo_subclass_fix.patching.versions import major_and_minor

_release = major_and_minor(bitsandbytes.__version__)

#: Whether the kernels are launched on the current stream, and not on the default one.
KERNELS_TAKE_STREAM = _release >= (0, 44)
#: Whether a `Linear4bit` casts its bias to its compute dtype, and not to its input's.
BIAS_FOLLOWS_COMPUTE_DTYPE = _release >= (0, 50)
#: Whether `matmul_4bit` stores the input's dtype in the `QuantState` on a CPU.
MATMUL_STORES_DTYPE = _release == (0, 49)
#: Whether the fake kernel of `gemv_4bit` takes several rows, as the real one does for a repacked weight.
FAKE_GEMV_TAKES_ROWS = _release >= (0, 50)
#: Whether the CPU's kernels take fp4, and packed weights that are stored in another dtype than `uint8`.
CPU_TAKES_ANY_WEIGHT = _release >= (0, 47)
#: Whether dequantisation on a CPU is native code.
HAS_NATIVE_DEQUANTISATION = _release >= (0, 49)
