"""The public names, which `gpudrop` hands out."""

from gpudrop.autograd.activations import (
    exp,
    gelu,
    log,
    log_sigmoid,
    relu,
    sigmoid,
    silu,
    softplus,
    sqrt,
    swiglu,
    tanh,
)
from gpudrop.autograd.arithmetic import add, div, matmul, mean, mul, reshape, sub, sum
from gpudrop.autograd.attention import attention
from gpudrop.autograd.choices import clip, maximum, minimum, where
from gpudrop.autograd.creation import from_dlpack, he, tensor, xavier
from gpudrop.autograd.custom import Function
from gpudrop.autograd.documents import document_bounds, document_sums
from gpudrop.autograd.embedding import embedding
from gpudrop.autograd.layout import concatenate, transpose
from gpudrop.autograd.losses import cross_entropy, mse
from gpudrop.autograd.masks import dropout_mask, inference_scale, masked_dropout
from gpudrop.autograd.norms import layer_norm, rms_norm
from gpudrop.autograd.own_kernel import empty_like, launch
from gpudrop.autograd.parameter import Parameter
from gpudrop.autograd.recompute import recomputable
from gpudrop.autograd.recurrent import causal_convolution, gated_delta_rule, gated_rms_norm
from gpudrop.autograd.rope import rope
from gpudrop.autograd.softmax import OnlineSoftmax, log_probabilities, log_softmax, softmax
from gpudrop.autograd.tape import Tape
from gpudrop.autograd.tensor import Tensor
from gpudrop.autograd.tiles import tiled
from gpudrop.backend.watch import region
from gpudrop.base.errors import (
    DeviceError,
    GpudropError,
    InputError,
    NonFiniteError,
    OutOfMemoryError,
    ReplayError,
    SnapshotError,
    StateError,
)
from gpudrop.base.rng import Generator
from gpudrop.checkpoints.folder import Run
from gpudrop.checkpoints.journal import Metrics
from gpudrop.data.summary import DataSummary
from gpudrop.dropout.stream import Dropout
from gpudrop.dropout.ticket import Ticket
from gpudrop.inference.answering import Answers, generate
from gpudrop.inference.conversation import Conversation, chat
from gpudrop.inference.evaluation import Score, score
from gpudrop.inference.exporting import export
from gpudrop.inference.loading import load
from gpudrop.inference.sampling import sample
from gpudrop.inference.tokenizing import Tokenizer
from gpudrop.model.batch import Batch
from gpudrop.model.config import DecoderConfig
from gpudrop.model.decoder import Decoder
from gpudrop.model.layers import Embedding, Head, LayerNorm, RMSNorm
from gpudrop.model.linear import Linear
from gpudrop.model.lora import LoRA
from gpudrop.model.outline import Layer
from gpudrop.model.output import Output
from gpudrop.model.sites import DropoutSite
from gpudrop.model.state import State
from gpudrop.model.transformer import Attention, Block, FeedForward, Stack, Transformer
from gpudrop.model.weight import Weight
from gpudrop.optim.muon import Muon
from gpudrop.optim.optimizers import SGD, Adam, AdamW, clip_grad_norm
from gpudrop.optim.schedule import (
    ConstantSchedule,
    CosineSchedule,
    LinearSchedule,
    ScalingSchedule,
    WSDSchedule,
    cosine_schedule,
)
from gpudrop.parallel.launch import lead
from gpudrop.parallel.leader import CutTrainer
from gpudrop.runs.analysis.diff import Comparison, diff
from gpudrop.runs.analysis.replay import Replay, replay
from gpudrop.runs.analysis.report import report
from gpudrop.runs.callbacks import Callback
from gpudrop.runs.logs import TensorBoard
from gpudrop.runs.plan import Inspection, Plan, inspect_data, plan
from gpudrop.runs.train import resume, train
from gpudrop.selfcheck.check import Diagnosis, doctor
from gpudrop.training.fingerprint import fingerprint
from gpudrop.training.objective import Objective, Targets
from gpudrop.training.passes import Evaluation, StepResult, evaluate
from gpudrop.training.snapshot import Snapshot
from gpudrop.training.spec import Cut
from gpudrop.training.trainer import Trainer
from gpudrop.training.updater import Part, Update
from gpudrop.version import __version__

__all__ = [
    "SGD",
    "Adam",
    "AdamW",
    "Answers",
    "Attention",
    "Batch",
    "Block",
    "Callback",
    "Comparison",
    "ConstantSchedule",
    "Conversation",
    "CosineSchedule",
    "Cut",
    "CutTrainer",
    "DataSummary",
    "Decoder",
    "DecoderConfig",
    "DeviceError",
    "Diagnosis",
    "Dropout",
    "DropoutSite",
    "Embedding",
    "Evaluation",
    "FeedForward",
    "Function",
    "Generator",
    "GpudropError",
    "Head",
    "InputError",
    "Inspection",
    "Layer",
    "LayerNorm",
    "Linear",
    "LinearSchedule",
    "LoRA",
    "Metrics",
    "Muon",
    "NonFiniteError",
    "Objective",
    "OnlineSoftmax",
    "OutOfMemoryError",
    "Output",
    "Parameter",
    "Part",
    "Plan",
    "RMSNorm",
    "Replay",
    "ReplayError",
    "Run",
    "ScalingSchedule",
    "Score",
    "Snapshot",
    "SnapshotError",
    "Stack",
    "State",
    "StateError",
    "StepResult",
    "Tape",
    "Targets",
    "Tensor",
    "TensorBoard",
    "Ticket",
    "Tokenizer",
    "Trainer",
    "Transformer",
    "Update",
    "WSDSchedule",
    "Weight",
    "__version__",
    "add",
    "attention",
    "causal_convolution",
    "chat",
    "clip",
    "clip_grad_norm",
    "concatenate",
    "cosine_schedule",
    "cross_entropy",
    "diff",
    "div",
    "doctor",
    "document_bounds",
    "document_sums",
    "dropout_mask",
    "embedding",
    "empty_like",
    "evaluate",
    "exp",
    "export",
    "fingerprint",
    "from_dlpack",
    "gated_delta_rule",
    "gated_rms_norm",
    "gelu",
    "generate",
    "he",
    "inference_scale",
    "inspect_data",
    "launch",
    "layer_norm",
    "lead",
    "load",
    "log",
    "log_probabilities",
    "log_sigmoid",
    "log_softmax",
    "masked_dropout",
    "matmul",
    "maximum",
    "mean",
    "minimum",
    "mse",
    "mul",
    "plan",
    "recomputable",
    "region",
    "relu",
    "replay",
    "report",
    "reshape",
    "resume",
    "rms_norm",
    "rope",
    "sample",
    "score",
    "sigmoid",
    "silu",
    "softmax",
    "softplus",
    "sqrt",
    "sub",
    "sum",
    "swiglu",
    "tanh",
    "tensor",
    "tiled",
    "train",
    "transpose",
    "where",
    "xavier",
]
