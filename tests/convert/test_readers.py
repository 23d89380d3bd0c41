"""The libraries that read a model's folder give the same outputs before and after a conversion."""

import json

import pytest
import torch

import lazyckpt
from tests.endpoint import Endpoint, Hub
from tests.reference import assert_all_same

pytestmark = pytest.mark.slow

IDS = torch.tensor([[1, 5, 9, 2]])
SENTENCES = ["a cat sat", "the dog ran"]


@pytest.fixture
def source(tmp_path):
    return tmp_path / "served" / "models"


@pytest.fixture(params=["disk", "s3", "hub"])
def convert(request, source, tmp_path):
    """Converts `source` from one kind of storage, and gives the new folder."""

    def run(name="out", **options):
        dest = tmp_path / name
        if request.param == "disk":
            lazyckpt.convert(source, dest, **options)
        elif request.param == "s3":
            bucket = request.getfixturevalue("s3")
            for path in source.rglob("*"):
                if path.is_file():
                    bucket.put(path, f"in/{path.relative_to(source).as_posix()}")
            lazyckpt.convert(f"{bucket.url}/in", f"{bucket.url}/{name}", **options)
            bucket.fs.invalidate_cache()
            bucket.fs.get(f"{bucket.url}/{name}", str(dest), recursive=True)
        else:
            with Endpoint(source.parent) as files, Endpoint(source.parent) as hub:
                hub.intercept = Hub(files, {"main": source.name})
                storage = {"endpoint": hub.url, "token": "hf_dummy"}
                lazyckpt.convert("hf://org/model", dest, storage_options=storage, dest_options={}, **options)
        return dest

    return run


def llama():
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    torch.manual_seed(1)
    config = transformers.LlamaConfig(vocab_size=32, tie_word_embeddings=True, **sizes)
    return transformers.LlamaForCausalLM(config).eval()


def test_transformers(source, convert):
    model = llama()
    model.generation_config.max_new_tokens = 7
    model.save_pretrained(source, max_shard_size="4kB")
    model.save_pretrained(source, variant="ema")
    load = type(model).from_pretrained
    for name, options in {"torch": {"format": "pt"}, "shards": {"max_shard_size": "3kB"}}.items():
        folder = convert(name, **options)
        for variant in (None, "ema"):
            after = load(folder, variant=variant)
            assert torch.equal(after(IDS).logits, model(IDS).logits)
            assert after.generation_config.max_new_tokens == 7
    after = load(convert("cast", dtype="bfloat16"), dtype="auto")
    assert after.dtype == torch.bfloat16
    assert torch.equal(after(IDS).logits, load(source, dtype=torch.bfloat16)(IDS).logits)


def test_peft(source, convert):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    model = peft.get_peft_model(llama(), config).eval()
    model.add_adapter("second", config)
    model.save_pretrained(source, safe_serialization=False)
    torch.save({"rate": 0.1}, source / "training_args.bin")
    folder = convert()
    assert not list(folder.rglob("*.bin"))
    for adapter, path in {"default": folder, "second": folder / "second"}.items():
        model.set_adapter(adapter)
        after = peft.PeftModel.from_pretrained(llama(), path)(IDS).logits
        assert torch.equal(after, model(IDS).logits)
        assert not torch.equal(after, llama()(IDS).logits)


def test_sentence_transformers(source, convert, tmp_path):
    library = pytest.importorskip("sentence_transformers")
    import transformers
    from sentence_transformers.sentence_transformer import modules as models

    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *" ".join(SENTENCES).split()]
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    transformers.BertModel(transformers.BertConfig(vocab_size=len(words), **sizes)).save_pretrained(tmp_path / "bert")
    (tmp_path / "bert" / "vocab.txt").write_text("\n".join(words))
    modules = [models.Transformer(str(tmp_path / "bert")), models.Pooling(8, "cls"), models.Dense(8, 4)]
    model = library.SentenceTransformer(modules=[*modules, models.Normalize()], device="cpu")
    model.save(str(source), safe_serialization=False, create_model_card=False)
    folder = convert()
    assert (folder / "2_Dense" / "model.safetensors").exists()
    after = library.SentenceTransformer(str(folder), device="cpu")
    assert (after.encode(SENTENCES) == model.encode(SENTENCES)).all()


def test_diffusers(source, convert):
    diffusers = pytest.importorskip("diffusers")
    blocks = {"down_block_types": ("DownBlock2D",), "up_block_types": ("UpBlock2D",), "block_out_channels": (4,)}
    unet = diffusers.UNet2DModel(sample_size=8, layers_per_block=1, norm_num_groups=2, add_attention=False, **blocks)
    vqvae = diffusers.VQModel(block_out_channels=(4,), norm_num_groups=2, num_vq_embeddings=8)
    pipeline = diffusers.LDMPipeline(vqvae, unet, diffusers.DDIMScheduler(beta_end=0.03))
    pipeline.save_pretrained(source, safe_serialization=False)
    pipeline.save_pretrained(source, variant="fp16")

    def image(made):
        return made(generator=torch.manual_seed(0), num_inference_steps=2, output_type="np").images

    folder, expected = convert(max_shard_size="4kB"), image(pipeline)
    assert json.loads((folder / "unet" / "diffusion_pytorch_model.safetensors.index.fp16.json").read_text())
    for variant in (None, "fp16"):
        after = type(pipeline).from_pretrained(folder, variant=variant, use_safetensors=True)
        for part in ("unet", "vqvae"):
            assert_all_same(*(dict(sorted(getattr(each, part).state_dict().items())) for each in (after, pipeline)))
        # Equal weights can give images that differ in the last place, when the files lay them out differently.
        torch.testing.assert_close(image(after), expected)


def test_a_published_embedding_model(tmp_path):
    library = pytest.importorskip("sentence_transformers")
    name = "sentence-transformers/all-MiniLM-L6-v2"
    try:
        before = library.SentenceTransformer(name, device="cpu")
    except OSError as error:
        pytest.skip(f"{name} cannot be fetched: {type(error).__name__}")
    lazyckpt.convert(f"hf://{name}", tmp_path / "out", format="pt")
    after = library.SentenceTransformer(str(tmp_path / "out"), device="cpu")
    assert (after.encode(SENTENCES) == before.encode(SENTENCES)).all()
