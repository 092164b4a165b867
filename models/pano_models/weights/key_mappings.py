"""How each published family names what we name."""

import re
from collections.abc import Callable

from pano_models.weights.translation import KeyMapping


def _shifted(template: str, by: int) -> Callable[[re.Match[str]], str]:
    """A replacement that moves the first group between counting from 0 and from 1."""
    return lambda match: template.format(int(match[1]) + by)


MIT: KeyMapping = [
    (r"^head\.", None),
    (r"(^|encoder\.)patch_embed(\d)\.norm", r"\1stage\2.embed_norm"),
    (r"(^|encoder\.)patch_embed(\d)(\.proj)?", r"\1stage\2.embed"),
    (r"(^|encoder\.)norm(\d)", r"\1stage\2.norm"),
    (r"(^|encoder\.)block(\d)", r"\1stage\2.blocks"),
    (r"(blocks\.\d+)\.norm1", r"\1.attention_norm"),
    (r"(blocks\.\d+)\.norm2", r"\1.mlp_norm"),
    (r"attn\.q\.", "attention.query."),
    (r"attn\.kv", "attention.key_value"),
    (r"attn\.sr", "attention.reduce.0"),
    (r"attn\.norm", "attention.reduce.1"),
    (r"attn\.proj", "attention.output"),
    (r"\.mlp\.fc1", ".mlp.expand"),
    (r"\.mlp\.fc2", ".mlp.project"),
    (r"dwconv\.dwconv", "depthwise"),
]
DEFORMABLE_STEM: KeyMapping = [(r"stage1\.embed\.(weight|bias)", r"stage1.embed.conv.\1")]

TRANS4PASS: KeyMapping = [
    (r"^backbone\.", "encoder."),
    (r"^(dede|decode)_head\.pred", "classifier"),
    (r"^(?:dede|decode)_head\.head(\d)", _shifted("branches.{}", -1)),
    *MIT,
    *DEFORMABLE_STEM,
    (r"sdp\.proj", "embed.0.conv"),
    (r"sdp\.norm", "embed.1"),
    (r"sdp\.", "embed.0."),
    (r"\.offset_conv", ".predictor[0]"),
    (r"\.modulator_conv", ".predictor[1]"),
    (r"_?mlp\.offset_modulator_conv\.depthwise", "_mlp.0.predictor.0"),
    (r"_?mlp\.offset_modulator_conv\.pointwise", "_mlp.0.predictor.1"),
    (r"\.(h|w|d)_?mlp\.(weight|bias)", r".\1_mlp.0.linear.\2"),
    (r"\.(h|w|d)_?mlp\.norm", r".\1_mlp.1"),
    (r"\.h_mlp", ".first_mixer"),
    (r"\.w_mlp", ".second_mixer"),
    (r"\.d_mlp", ".token_mixer"),
    (r"\.c_?mlp", ".channel_mixer"),
    (r"(branches\.\d)\.proj", r"\1.output"),
    (r"(branches\.\d)\.norm1", r"\1.pool_norm"),
    (r"\.fc1", ".first"),
    (r"\.fc2", ".second"),
    (r"se\.conv_reduce", "squeeze"),
    (r"se\.conv_expand", "excite"),
]

HUGGING_FACE_MIT: KeyMapping = [
    (r"^classifier\.", None),
    # As transformers 5 names them in memory...
    (r"\bstages\.(\d)\.patch_embeddings", r"patch_embeddings.\1"),
    (r"\bstages\.(\d)\.blocks", r"block.\1"),
    (r"\bstages\.(\d)\.layer_norm", r"layer_norm.\1"),
    (r"layernorm_before", "layer_norm_1"),
    (r"layernorm_after", "layer_norm_2"),
    (r"q_proj", "self.query"),
    (r"k_proj", "self.key"),
    (r"v_proj", "self.value"),
    (r"o_proj", "output.dense"),
    (r"sequence_reduction\.sequence_reduction", "self.sr"),
    (r"sequence_reduction\.layer_norm", "self.layer_norm"),
    (r"mlp\.fc(\d)", r"mlp.dense\1"),
    # ...and as it saves them.
    (r"(^|segformer\.)encoder\.", r"\1"),
    (r"\bpatch_embeddings\.(\d)", _shifted("stage{}.embed", 1)),
    (r"\bblock\.(\d)", _shifted("stage{}.blocks", 1)),
    (r"\blayer_norm\.(\d)", _shifted("stage{}.norm", 1)),
    (r"embed\.proj", "embed"),
    (r"embed\.layer_norm", "embed_norm"),
    (r"layer_norm_1", "attention_norm"),
    (r"layer_norm_2", "mlp_norm"),
    (r"self\.query", "query"),
    (r"self\.key\.", "key_value[0]."),
    (r"self\.value", "key_value[1]"),
    (r"self\.sr", "reduce.0"),
    (r"self\.layer_norm", "reduce.1"),
    (r"output\.dense", "output"),
    (r"dense1", "expand"),
    (r"dense2", "project"),
    (r"dwconv\.dwconv", "depthwise"),
]

SEGFORMER: KeyMapping = [
    *HUGGING_FACE_MIT,
    (r"^segformer\.", "encoder."),
    (r"^decode_head\.linear_(?:c|projections)\.(\d)\.proj", r"branches.\1"),
    (r"^decode_head\.linear_fuse", "fuse.0"),
    (r"^decode_head\.batch_norm", "fuse.1"),
    (r"^decode_head\.", ""),
]

NVLABS_SEGFORMER: KeyMapping = [
    (r"^decode_head\.conv_seg\.", None),  # mmsegmentation's own classifier, which is never called
    (r"^backbone\.", "encoder."),
    *MIT,
    (r"^decode_head\.linear_c(\d)\.proj", _shifted("branches.{}", -1)),
    (r"^decode_head\.linear_fuse\.conv", "fuse.0"),
    (r"^decode_head\.linear_fuse\.bn", "fuse.1"),
    (r"^decode_head\.linear_pred", "classifier"),
]

RESNET: KeyMapping = [
    (r"(^|encoder\.)fc\.", None),
    (r"(^|encoder\.)conv1", r"\1stem.0"),
    (r"(^|encoder\.)bn1", r"\1stem.1"),
    (r"\blayer(\d)", _shifted("stages.{}", -1)),
    (r"\.conv(\d)\b", _shifted(".branch.{}.0", -1)),
    (r"\.bn(\d)\b", _shifted(".branch.{}.1", -1)),
    (r"\.downsample", ".shortcut"),
]

# The region branch of P2PDA's RCDAM, which serves training only.
_REGION_BRANCH = (
    r"(^|\.)(rcb|rib|out1|head_semantic_logit|clslayer[23]"
    r"|(feats|query|value|collect|interact|distribute|final)_conv)\.",
    None,
)

DANET: KeyMapping = [
    _REGION_BRANCH,
    (r"^head\.conv_c3\.", None),  # computed, but never trained
    (r"^model\.", "encoder."),
    *RESNET,
    (r"^head\.conv_p1", "position.0"),
    (r"^head\.pam", "position.1"),
    (r"^head\.conv_p2", "position.2"),
    (r"^head\.conv_c1", "channel.0"),
    (r"^head\.cam", "channel.1"),
    (r"^head\.conv_c2", "channel.2"),
    (r"\.(alpha|beta)$", ".gamma"),
    (r"\.conv_b\.", ".query."),
    (r"\.conv_c\.", ".key."),
    (r"\.conv_d\.", ".value."),
    (r"^head\.out\.1", "classifier"),
    (r"^head\.conv_p3\.1", "aux_classifier"),
]

FANET: KeyMapping = [
    _REGION_BRANCH,
    (r"^(fam_32\.smooth|fam_4\.up)\.", None),  # these affect nothing
    # Each norm is stored twice, and only the inner copy acts.
    (r"(bn\d?|downsample\.1)\.bn\.(\w+)$", r"\1.live \2"),
    (r"(bn\d?|downsample\.1)\.\w+$", None),
    (r"live ", ""),
    (r"^resnet\.", "encoder."),
    *RESNET,
    (r"^fam_(\d+)\.(up|smooth)", lambda match: f"{match[2]}{2 * int(match[1])}"),
    (r"^fam_(4|8|16|32)", lambda match: f"attention.{int(match[1]).bit_length() - 3}"),
    (r"\.w_qs", ".query"),
    (r"\.w_ks", ".key"),
    (r"\.w_vs", ".value"),
    (r"\.latlayer3", ".output"),
    (r"^clslayer1", "aux_classifier"),
    (r"^clslayer", "classifier"),
    (r"\.conv\b", ".0"),
    (r"\.(bn|conv_out)\b", ".1"),
]

ERFNET: KeyMapping = [
    _REGION_BRANCH,
    (r"^output_conv\.", None),  # the region branch's boundary head
    (r"^encoder\.initial_block", "stem"),
    (r"^encoder\.output_conv", "aux_classifier"),
    (r"^decoder\.output_conv", "classifier"),
    (r"\.layers", ""),
    (r"conv3x1_(\d)", r"pair\1.vertical"),
    (r"conv1x3_(\d)", r"pair\1.horizontal"),
    (r"\.bn(\d)", r".pair\1.norm"),
    (r"\.bn\.", ".norm."),
]

ENET: KeyMapping = [
    (r"^initial_block\.main_branch", "stem_conv"),
    (r"^initial_block\.batch_norm", "stem_norm"),
    (r"^initial_block\.out_activation", "stem_activation"),
    (r"^transposed_conv", "classifier"),
    (r"^(upsample\d_0)\.ext_conv2", r"\1.expand"),
    (r"^[a-z]+(\d)_(\d)", r"stage\1.\2"),
    (r"main_conv1", "skip"),
    (r"ext_tconv1_bnorm", "norm"),
    (r"ext_tconv1", "transposed"),
    (r"ext_conv1", "reduce"),
    (r"ext_conv2", "spatial"),
    (r"ext_conv3", "expand"),
    (r"out_activation", "activation"),
]
