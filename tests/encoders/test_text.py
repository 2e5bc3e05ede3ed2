"""Instructions are embedded once by a frozen model, which the checkpoint holds."""

import json
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

import voltrl
from voltrl.algorithms.ppo import PPO
from voltrl.algorithms.qtransformer import QTransformer
from voltrl.checkpoint.format import write_tensors
from voltrl.checkpoint.networks import building_for
from voltrl.core import Box, Spec, Text
from voltrl.encoders.text import Sentences, Words
from voltrl.errors import UserError
from voltrl.export import export_policy
from voltrl.loading import load_weights

from support import assert_same_run, differences, last_checkpoint, learned_state, train, train_until

ON_TEXT = ("experiment=ppo", "env.id=rich_envs:Gripper-v0", "trainer.max_steps=8")


@pytest.fixture
def bert(tmp_path):
    """A tiny sentence model in a folder, as the hub would give it."""
    transformers = pytest.importorskip("transformers")
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "go", "left", "right"]
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
    model = transformers.BertModel(transformers.BertConfig(vocab_size=len(words), **sizes)).eval()
    model.save_pretrained(tmp_path / "bert")
    vocabulary = {word: n for n, word in enumerate(words)}
    transformers.BertTokenizer(vocab=vocabulary, do_lower_case=True).save_pretrained(tmp_path / "bert")
    return model


def test_each_distinct_text_is_embedded_once(monkeypatch):
    seen, embed = [], Words.embed_text
    monkeypatch.setattr(Words, "embed_text", lambda self, text: seen.append(text) or embed(self, text))
    encoder, texts = Words(), torch.from_numpy(Text().encode([["öffne", "close"], ["close", ""]]))
    first, second = encoder(texts), encoder(texts)
    assert sorted(seen) == ["", "close", "öffne"]
    assert first.equal(second)
    assert first[0, 1].equal(first[1, 0])
    assert first.norm(dim=-1).round(decimals=4).tolist() == [[1, 1], [1, 0]]


def test_a_sentence_is_the_mean_of_its_tokens(bert):
    expected = bert(torch.tensor([[2, 5, 6, 3]])).last_hidden_state[0].mean(0)
    torch.testing.assert_close(Sentences("bert").embed_text("Go left"), expected / expected.norm())


def declare(**modules):
    """Write the files in which sentence-transformers describes the modules after the transformer."""
    listed = [{"path": "", "type": "sentence_transformers.models.Transformer"}]
    for kind, config in modules.items():
        listed.append({"path": kind, "type": f"sentence_transformers.models.{kind}"})
        Path("bert", kind).mkdir()
        Path("bert", kind, "config.json").write_text(json.dumps(config))
    Path("bert/modules.json").write_text(json.dumps(listed))


def saved(model):
    checkpoint = {"state_dict": model.state_dict()}
    model.on_save_checkpoint(checkpoint)
    return checkpoint


@pytest.mark.parametrize(
    ("config", "pool"),
    [
        ({"pooling_mode_cls_token": True, "pooling_mode_mean_tokens": False}, lambda t: t[0]),
        ({"pooling_mode": "lasttoken"}, lambda t: t[3]),
        ({"pooling_mode": "weightedmean"}, lambda t: t[0] + 2 * t[1] + 3 * t[2] + 4 * t[3]),
        ({"pooling_mode": ["mean_sqrt_len_tokens", "max"]}, lambda t: torch.cat([t.sum(0) / 2, t.max(0).values])),
    ],
)
def test_a_sentence_is_pooled_as_its_model_says(bert, config, pool):
    declare(Pooling=config, Normalize={})
    expected = pool(bert(torch.tensor([[2, 5, 6, 3]])).last_hidden_state[0])
    torch.testing.assert_close(
        Sentences("bert")(torch.from_numpy(Text().encode("go left"))), expected / expected.norm()
    )


def test_a_layer_after_the_pooling_is_applied_and_stored(bert):
    dense = {"out_features": 3, "bias": True, "activation_function": "torch.nn.modules.activation.Tanh"}
    declare(Pooling={"pooling_mode": "cls"}, Dense=dense)
    weight, bias = torch.randn(3, 8), torch.randn(3)
    torch.save({"linear.weight": weight, "linear.bias": bias}, "bert/Dense/pytorch_model.bin")
    write_tensors(Path("a.ckpt"), saved(PPO(Spec(Text(), Box.unit(1)), width=8, text_encoder="bert")))
    shutil.rmtree("bert")
    expected = (weight @ bert(torch.tensor([[2, 5, 6, 3]])).last_hidden_state[0, 0].detach() + bias).tanh()
    np.testing.assert_allclose(voltrl.load_policy("a.ckpt").embed("go left"), expected / expected.norm(), atol=1e-6)


def test_a_module_that_we_lack_is_refused(bert):
    declare(LSTM={})
    with pytest.raises(UserError, match="it has a LSTM module"):
        Sentences("bert")


def test_a_checkpoint_of_format_1_goes_on_averaging(bert):
    spec = Spec(Text(), Box.unit(1))
    old = PPO(spec, width=8, text_encoder="bert")
    checkpoint, expected = saved(old), old.policy().embed("go left")
    checkpoint["voltrl"]["format"] = 1
    del checkpoint["voltrl"]["networks"]["bert"]["pooling"]
    write_tensors(Path("old.ckpt"), checkpoint)
    declare(Pooling={"pooling_mode": "cls"})
    load_weights(new := PPO(spec, width=8, text_encoder="bert"), "old.ckpt")
    for policy in (voltrl.load_policy("old.ckpt"), new.policy()):
        np.testing.assert_array_equal(policy.embed("go left"), expected)


def test_a_run_resumes_and_its_policy_loads_without_the_model_s_files(bert):
    settings = (*ON_TEXT, "model.text_encoder=bert")
    straight, expected = train("straight", *settings), Sentences("bert").embed_text("go right")
    train_until(3, "run", *settings)
    shutil.rmtree("bert")
    assert_same_run(straight, train("run", *settings))
    policy = voltrl.load_policy("run/checkpoints/last.ckpt")
    np.testing.assert_array_equal(policy.embed("go right"), expected)
    assert not any("text_encoder" in name for name, _ in policy.named_parameters())
    with pytest.raises(UserError, match=r"(?s)Cannot load model\.text_encoder=bert.*text_encoder=words"):
        train("new", *settings)


def test_a_checkpoint_cannot_have_another_model_fetched_or_built(bert):
    stored = Sentences("bert").description
    for header, message in [
        ({"networks": None}, "does not hold"),
        ({"networks": {"bert": {**stored, "config": {"model_type": "timm_wrapper"}}}}, "no plain text encoder"),
        ({"networks": {"bert": {**stored, "config": {"model_type": "bert", "a": {"model_type": "x"}}}}}, "no plain"),
    ]:
        with building_for(header), pytest.raises(UserError, match=message):
            Sentences("bert")


def test_a_text_encoder_can_be_sent_to_another_process(bert):
    encoder, text = Sentences("bert"), torch.from_numpy(Text().encode("go left"))
    assert encoder(text).equal(pickle.loads(pickle.dumps(encoder))(text))


def test_a_compiled_run_gets_the_embeddings_and_learns_the_same(capsys):
    settings = ("experiment=qtransformer_language", "trainer.max_steps=3", "model.random_shift=0")
    eager, compiled = train("eager", *settings), train("compiled", *settings, "compile=eager")
    assert last_checkpoint(compiled)["run"]["layout"]["compile"]
    assert "Warning" not in capsys.readouterr().out
    torch.testing.assert_close(learned_state(compiled)["weights"], learned_state(eager)["weights"], atol=2e-3, rtol=0)
    assert differences(
        learned_state(eager)["weights"], learned_state(train("short", *settings, "trainer.max_steps=1"))["weights"]
    )


def test_act_takes_a_string_which_steers_the_convolutions_and_an_export_takes_its_embedding():
    torch.manual_seed(0)
    spec = Spec({"camera": Box((16, 16, 3), "uint8"), "instruction": Text()}, Box.unit(3))
    policy = QTransformer(spec, width=8, heads=2, layers=1, history=2, text_encoder="words").policy().eval()
    for weight in policy.parameters():
        weight.detach().normal_()
    texts = ["open the drawer", "schließe die Tür", "wipe", "push it left"]
    images = np.random.default_rng(0).integers(256, size=(1, 16, 16, 3), dtype=np.uint8).repeat(4, 0)
    actions = policy.act({"camera": images, "instruction": texts})
    assert len(np.unique(actions, axis=0)) > 1
    policy.reset()
    np.testing.assert_array_equal(policy.act({"camera": images[1], "instruction": texts[1]}), actions[1])
    inputs = export_policy(policy, "policy.pt2")["inputs"]
    state = [torch.zeros(4, *inputs["state_states"]["shape"][1:]), torch.zeros(4, dtype=torch.int64)]
    given = [torch.from_numpy(images), torch.from_numpy(policy.embed(texts)), torch.ones(4, dtype=torch.bool), *state]
    np.testing.assert_allclose(torch.export.load("policy.pt2").module()(*given)[0], actions, atol=1e-6)
