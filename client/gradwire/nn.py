"""Layers, with the names and parameter layouts of `torch.nn`. Each infers its input size when it is first called."""

from gradwire_engine.core.layer import Layer
from gradwire_engine.nn.attention import MultiheadAttention, TransformerEncoderLayer
from gradwire_engine.nn.convolution import Conv1d, Conv2d, Conv3d
from gradwire_engine.nn.dense import Dropout, Embedding, Linear
from gradwire_engine.nn.normalization import BatchNorm1d, BatchNorm2d, LayerNorm
from gradwire_engine.nn.recurrent import GRU, LSTM, RNN, GRUCell, LSTMCell, RNNCell

__all__ = [
    "GRU",
    "LSTM",
    "RNN",
    "BatchNorm1d",
    "BatchNorm2d",
    "Conv1d",
    "Conv2d",
    "Conv3d",
    "Dropout",
    "Embedding",
    "GRUCell",
    "LSTMCell",
    "Layer",
    "LayerNorm",
    "Linear",
    "MultiheadAttention",
    "RNNCell",
    "TransformerEncoderLayer",
]
