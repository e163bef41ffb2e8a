import pytest
import torch
from safetensors.torch import load_file

from minitune.config.reader import read_config
from minitune.data.dataset import load_dataset
from minitune.data.tokenizer.tokenizer import Tokenizer
from minitune.io.hub import ModelFiles
from minitune.layers.head import TokenRows
from minitune.weights.new_tokens import UsedTokens
from minitune.weights.source import ModelSource
from tests.support import EACH_PATH, FUSED, assert_all_close, families, reference
from tests.support.checkpoints import edit
from tests.support.tiny import LLAMA, load_model, loss_and_gradients, random_examples, write_model

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
ROWS = "base_model.model.{}.token_adapter.trainable_tokens_delta"


@pytest.fixture(scope="module")
def words(tiny):
    return Tokenizer(ModelFiles(str(tiny)))


def loaded(job, *overrides):
    """The model as training finds it, and its examples."""
    config = read_config(job.config, overrides)
    source = ModelSource(config)
    examples = load_dataset(config.data, source.encoder(), 0).train
    model = source.build(torch.float32, FUSED)
    source.load(model, torch.device("cpu"), UsedTokens.of_examples(examples))
    return model, examples


@EACH_PATH
@pytest.mark.parametrize("tied", [False, True])
def test_a_few_rows_get_the_gradient_that_the_whole_matrix_would(backend, device, tied, tmp_path):
    base, examples, ids = write_model(tmp_path, tie_word_embeddings=tied), random_examples(vocab=12), [11, 3, 329]
    model, theirs = load_model(base, backend, device).requires_grad_(False), reference.load(base)
    expected = reference.loss_and_gradients(theirs, examples)
    model.embedding_rows = TokenRows(ids, model.embedding.weight)
    model.head_rows = None if tied else TokenRows(ids, model.head)
    model.embedding.weight[ids], model.head[ids] = 7.0, 7.0  # what the rows stand in for must play no part
    wanted = {"loss": expected["loss"], "embedding_rows.rows": expected[EMBEDDING][sorted(ids)]}
    wanted |= {} if tied else {"head_rows.rows": expected[HEAD][sorted(ids)]}
    assert_all_close(loss_and_gradients(model, examples), wanted, 2e-5)


@pytest.mark.parametrize("count", [1, 40])
def test_a_padded_embedding_only_grows_and_new_rows_start_from_their_pieces(count, job, words, tmp_path):
    size = len(words.vocabulary)
    base, tokens = write_model(tmp_path / "base", vocab_size=size + 28), [f"<two {i}>" for i in range(count)]
    model, _ = loaded(job, f"model.name={base}", f"model.add_tokens=[{','.join(tokens)}]")
    stored = load_file(base / "model.safetensors")
    for name, (matrix, trained) in model.token_matrices().items():
        old = stored[f"{name}.weight"]
        assert len(matrix) == size + max(28, count) and trained.ids.tolist() == list(range(size, size + count))
        assert torch.equal(matrix[:size], old[:size]) and torch.equal(matrix[size + count :], old[size + count :])
        torch.testing.assert_close(trained.rows, torch.stack([old[words.encode(token)].mean(0) for token in tokens]))


@pytest.mark.parametrize(
    ("config", "settings"),
    [
        (LLAMA, []),
        (LLAMA | {"tie_word_embeddings": True}, []),
        (LLAMA | {"vocab_size": 330}, []),
        (LLAMA, ["lora.also_train=lm_head"]),
        (LLAMA | {"tie_word_embeddings": True}, ["lora.also_train=lm_head"]),
        (families.FALCON, []),
        (families.FALCON_11B, []),
    ],
    ids=["untied", "tied", "padded", "whole head", "whole and tied", "falcon", "falcon, untied"],
)
def test_peft_loads_the_adapter_and_merges_it(config, settings, job, words, tmp_path, request):
    vocab = 330 if request.node.callspec.id == "padded" else len(words.vocabulary)
    base = write_model(tmp_path / "base", config, vocab_size=vocab)
    settings = [f"model.name={base}", "model.add_tokens=[follows,ber 1]", *settings]
    start, examples = loaded(job, *settings)
    saved = job.train(*settings)
    assert sum(len(tensor) == 2 for tensor in saved.values()) == sum(
        bool(r) for _, r in start.token_matrices().values()
    )
    for name, (_, trained) in start.token_matrices().items():
        assert trained is None or (saved[ROWS.format(name)] != trained.rows).any(1).all()

    tokenizer = pytest.importorskip("transformers").AutoTokenizer.from_pretrained(job.output / "adapter")
    assert tokenizer.encode("followsber 1") == [len(words.vocabulary), len(words.vocabulary) + 1]
    theirs = pytest.importorskip("peft").AutoPeftModelForCausalLM.from_pretrained(job.output / "adapter")
    assert reference.mean_loss(theirs, examples).item() == pytest.approx(job.metrics("eval_loss")[-1], rel=1e-5)
    theirs.merge_and_unload().save_pretrained(tmp_path / "merged")
    merged = reference.load(tmp_path / "merged")
    assert reference.mean_loss(merged, examples).item() == pytest.approx(job.metrics("eval_loss")[-1], rel=1e-5)


def test_a_fully_tuned_model_is_saved_at_its_new_size(job, words, tmp_path):
    base = write_model(tmp_path / "base", vocab_size=len(words.vocabulary))
    settings = f"model.name={base}", "model.add_tokens=follows", "train.method=full"
    job.train(*settings)
    loss = reference.mean_loss(reference.load(job.output / "model"), loaded(job, *settings)[1])
    assert loss.item() == pytest.approx(job.metrics("eval_loss")[-1], rel=1e-5)


@pytest.mark.parametrize("state", ["zero", "duplicates"])
def test_chat_tokens_that_were_never_trained(state, job, words, tmp_path, capsys):
    bos, turn, end = (words.id_of(token) for token in ("<s>", "<|turn|>", "<|end|>"))

    def untrain(tensors):
        for name, ids in ((EMBEDDING, [turn, end]), (HEAD, [bos, turn, end])):
            tensors[name][ids] = (
                1e-20 if state == "zero" else tensors[name][-1] * (1 + 1e-3 * torch.randn(len(ids), 48))
            )

    edit(base := write_model(tmp_path / "base"), untrain)
    model, _ = loaded(job, f"model.name={base}")
    assert "untrained rows for <|turn|>, <|end|>" in capsys.readouterr().err
    assert (model.embedding_rows.ids.tolist(), model.head_rows.ids.tolist()) == ([turn, end], [end])
    assert (
        model.embedding_rows.rows.norm(dim=1).min() > 0.1
        and torch.cosine_similarity(*model.embedding_rows.rows, 0) < 0.99
    )

    job.train(f"model.name={base}")
    theirs = reference.with_adapter(reference.load(base), job.output / "adapter")
    assert reference.mean_loss(theirs, job.examples()).item() == pytest.approx(job.metrics("eval_loss")[-1], rel=1e-5)


def test_a_chat_models_tokens_are_left_alone(job, smol):
    model, _ = loaded(job, f"model.name={smol}")
    assert model.embedding_rows is None


@pytest.mark.slow
def test_a_real_base_models_chat_tokens_are_found(job, smol, tmp_path):
    (tmp_path / "chat.jinja").write_text(Tokenizer(ModelFiles(str(smol))).chat_templates()["default"][0])
    model, _ = loaded(job, "model.name=HuggingFaceTB/SmolLM2-135M", f"data.chat_template={tmp_path / 'chat.jinja'}")
    assert model.embedding_rows.ids.tolist() == [1, 2]


def test_a_token_past_the_embedding_is_named_and_can_be_added(job, words, tmp_path, capsys):
    base = f"model.name={write_model(tmp_path / 'base', vocab_size=words.id_of('<|end|>'))}"
    assert "the token '<|end|>' has id" in job.refusal(capsys, base)
    assert len(job.train(base, "model.add_tokens=<|end|>")[ROWS.format("lm_head")]) == 3


def test_a_token_that_the_base_can_write_keeps_its_embedding(job, words, tmp_path):
    def like_another(tensors):
        tensors[EMBEDDING][words.id_of("<|end|>")] = tensors[EMBEDDING][-1]

    edit(base := write_model(tmp_path / "base"), like_another)
    assert loaded(job, f"model.name={base}")[0].embedding_rows is None
