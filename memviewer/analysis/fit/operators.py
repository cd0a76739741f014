"""Kinds of torch's operators, by the name that Python calls. Autocast's are those of torch's own lists."""


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


RECURRENT = _names("lstm gru rnn_tanh rnn_relu")
WITH_WEIGHTS = RECURRENT | _names(
    "linear addmm conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d convolution prelu "
    "lstm_cell gru_cell rnn_tanh_cell rnn_relu_cell"
)
CONVOLUTIONS = _names("conv1d conv2d conv3d convolution")
COPIES = _names("clone contiguous reshape flatten cat stack to _to_copy index gather repeat embedding")
MADE_ANEW = _names("embedding zeros ones full empty randn rand arange tensor eye to")
"""Their type does not follow that of an activation."""
SUMS = _names("add sub")
CASTS, PRODUCTS = _names("_to_copy"), _names("addmm mm")
"""These two are kernels."""

AUTOCAST_LOWERS = WITH_WEIGHTS | _names("matmul mm bmm baddbmm addbmm einsum scaled_dot_product_attention")
_LOSSES = _names(
    "cross_entropy_loss nll_loss nll_loss_nd mse_loss l1_loss smooth_l1_loss huber_loss kl_div cdist prod "
    "binary_cross_entropy_with_logits cosine_embedding_loss margin_ranking_loss triplet_margin_loss"
)
FLOAT32_ON_CPU = _LOSSES | _names(
    "avg_pool3d max_pool3d adaptive_avg_pool3d grid_sampler ctc_loss binary_cross_entropy"
)
FLOAT32_ON_CUDA = _LOSSES | _names(
    "softmax log_softmax layer_norm group_norm rms_norm pow exp expm1 log log1p log2 log10 sum cumsum "
    "cumprod norm linalg_vector_norm softplus rsqrt reciprocal cosine_similarity logsumexp "
    "upsample_nearest2d upsample_bilinear2d upsample_bicubic2d"
)
