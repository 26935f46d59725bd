"""Stock Hugging Face encoders, with small random weights."""

import numpy as np
import pytest

from qnn import from_torch, quantize_model
from qnn.graph.interpreter import run_graph
from tests.support.layer_by_layer import decibels
from tests.support.pytorch import MARKS, assert_same, torch

transformers = pytest.importorskip("transformers")
pytestmark = MARKS

SMALL = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}


def encoder(name, attention="sdpa", **options):
    config = transformers.AutoConfig.for_model(name, **SMALL, **options)
    return transformers.AutoModel.from_config(config, attn_implementation=attention).eval()


def padded(batch, length):
    lengths = torch.linspace(length, 1, batch).long()
    return torch.randint(50, (batch, length)), (torch.arange(length) < lengths[:, None]).long()


def assert_whole_operations(model):
    ops = [node.op for node in model.graph.nodes]
    assert (ops.count("Attention"), ops.count("Gelu"), ops.count("LayerNormalization")) == (2, 2, 5)


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize("name", ["bert", "distilbert"])
def test_text(name, attention):
    module = encoder(name, attention, vocab_size=50, intermediate_size=32, hidden_dim=32)
    model = from_torch(module, padded(1, 8))  # its mask hides nothing, which the module can tell
    assert [x.shape for x in model.inputs] == [(None, None)] * 2
    assert_whole_operations(model)
    for shape in [(3, 21), (1, 1), (2, 2)]:
        assert_same(model, module, *padded(*shape))

    def nothing_is_square(node, inputs, outputs):
        assert all(y.shape.count(21) < 2 for y in outputs), node

    run_graph(
        model.graph,
        {"input0": np.ones((3, 21), int), "input1": np.ones((3, 21), int)},
        nothing_is_square,
    )


class MeanPooled(torch.nn.Module):
    def __init__(self, module):
        super().__init__()
        self.module = module

    def forward(self, ids, mask):
        states, weights = self.module(ids, attention_mask=mask)[0], mask[..., None].float()
        return torch.nn.functional.normalize((states * weights).sum(1) / weights.sum(1))


@pytest.mark.parametrize("name", ["roberta", "mpnet"])
def test_an_embedding_has_the_same_bytes_alone_and_padded(name):
    module = MeanPooled(encoder(name, "eager", vocab_size=50, intermediate_size=32)).eval()
    model, (ids, mask) = from_torch(module, padded(2, 8)), padded(3, 41)
    assert_same(model, module, ids, mask)
    for each in (model, quantize_model(model)):
        assert each.exact
        assert each(ids, mask)[1].tobytes() == each(ids[1:2, :21], mask[1:2, :21]).tobytes()


def test_memory_grows_with_the_tokens():
    module = encoder("bert", vocab_size=50, intermediate_size=32)
    model, arenas = from_torch(module, padded(2, 8), threads=1), []
    for length in (128, 512):
        model(*padded(4, length))
        arenas.append(model.arena_bytes)
    assert arenas[1] <= 4 * arenas[0]


def test_a_tokenizers_output_is_the_example():
    module = encoder("bert", vocab_size=50, intermediate_size=32)

    def encoding(batch, length):
        ids, mask = padded(batch, length)
        tensors = {"input_ids": ids, "token_type_ids": ids % 2, "attention_mask": mask}
        return transformers.BatchEncoding(tensors)

    model, inputs = from_torch(module, encoding(2, 2)), encoding(3, 7)
    results, expected = model.run(inputs), module(**inputs)
    assert list(results) == ["last_hidden_state", "pooler_output"]
    for name, y in results.items():
        np.testing.assert_allclose(y, expected[name], atol=2e-5)


def test_vit():
    module = encoder("vit", image_size=16, patch_size=4, intermediate_size=32)
    model = from_torch(module, torch.randn(1, 3, 16, 16))
    assert model.inputs[0].shape == (None, 3, 16, 16)
    assert_whole_operations(model)
    assert_same(model, module, torch.randn(3, 3, 16, 16))


def test_an_imported_encoder_quantizes_without_samples():
    module, inputs = encoder("bert", vocab_size=50, intermediate_size=32), padded(3, 11)
    model = quantize_model(from_torch(module, padded(2, 8)))
    assert [node.op for node in model.graph.nodes].count("DynamicLinear") >= 8
    assert decibels(model(*inputs)[0], module(*inputs)[0].numpy()) > 35
