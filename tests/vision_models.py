"""Tiny random models that read images, each with a processor and a template, and rows with pictures.

`tiny(family)` takes the names in `VISION`. Keywords change the language model's config.
"""

import json

import numpy as np
import torch
import transformers
from PIL import Image
from published_models import GEMMA, QWEN, TEXT
from tiny_models import WORDS, make_tokenizer, write_jsonl

_TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
_TOWER |= {"initializer_range": 0.1}
_QWEN_TOWER = {"depth": 2, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 32}
_QWEN_TOWER |= {"patch_size": 4, "num_position_embeddings": 16, "initializer_range": 0.1}
_AXES = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 1, 1], "mrope_interleaved": True}
_HALVES = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
_WINDOW = {"sliding_window": 6, "layer_types": ["sliding_attention", "full_attention"]}


def _template(image, takes_strings=True):
    text = "{% if message.content is string %}{{ message.content }}{% endif %}" * takes_strings
    return (
        "{% for message in messages %}<|im_start|>{{ message.role }}\n"
        + text
        + "{% for part in message.content %}"
        "{% if part.type == 'image' %}" + image + "{% elif part.type == 'text' %}{{ part.text }}{% endif %}"
        "{% endfor %}<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    )


def _tokenizer(template, unnamed=(), **named):
    tokenizer = make_tokenizer()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer.backend_tokenizer,
        eos_token=tokenizer.eos_token,
        pad_token=tokenizer.pad_token,
        chat_template=template,
        extra_special_tokens=list(unnamed),
        model_specific_special_tokens=named,
    )


def _smolvlm():
    tiles = [f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)]
    special = ["<fake_token_around_image>", "<image>", "<end_of_utterance>", "<global-img>", *tiles]
    tokenizer = _tokenizer(_template("<image>", takes_strings=False), special)
    config = {
        "text_config": {**TEXT, "model_type": "llama"},
        "vision_config": {**_TOWER, "image_size": 16, "patch_size": 4},
        "image_token_id": tokenizer.convert_tokens_to_ids("<image>"),
        "pad_token_id": 0,
    }
    images = {"image_processor_type": "Idefics3ImageProcessor", "size": {"longest_edge": 32}, **_HALVES}
    images |= {"max_image_size": {"longest_edge": 16}}
    files = {"preprocessor_config.json": images, "processor_config.json": {"image_seq_len": 4}}
    return "idefics3", "Idefics3Processor", tokenizer, config, files


def _qwen(kind, text, tower):
    names = {"image": "image_pad", "video": "video_pad"} | {n: n for n in ("vision_start", "vision_end")}
    tokens = {f"{name}_token_id": f"<|{token}|>" for name, token in names.items()}
    tokenizer = _tokenizer(_template("<|vision_start|><|image_pad|><|vision_end|>"), tokens.values())
    config = {"text_config": text, "vision_config": _QWEN_TOWER | tower}
    config |= {name: tokenizer.convert_tokens_to_ids(token) for name, token in tokens.items()}
    shared = {"size": {"shortest_edge": 256, "longest_edge": 1024}, "patch_size": 4, **_HALVES}
    files = {
        "preprocessor_config.json": shared | {"image_processor_type": "Qwen2VLImageProcessorFast"},
        "video_preprocessor_config.json": shared | {"video_processor_type": "Qwen3VLVideoProcessor"},
    }
    return kind, "Qwen3VLProcessor", tokenizer, config, files


def _gemma3():
    tokenizer = _tokenizer(
        _template("<start_of_image>"),
        boi_token="<start_of_image>",
        eoi_token="<end_of_image>",
        image_token="<image_soft_token>",
    )
    config = {
        "text_config": TEXT | _WINDOW,
        "vision_config": {**_TOWER, "image_size": 24, "patch_size": 4},
        "mm_tokens_per_image": 9,
    }
    config |= {f"{n}_token_index": getattr(tokenizer, f"{n}_token_id") for n in ("boi", "eoi", "image")}
    images = {"image_processor_type": "Gemma3ImageProcessor", "size": {"height": 24, "width": 24}}
    files = {"preprocessor_config.json": images, "processor_config.json": {"image_seq_length": 9}}
    return "gemma3", "Gemma3Processor", tokenizer, config, files


def _gemma4():
    named = {"boi": "<|image>", "eoi": "<image|>", "image": "<|image|>", "boa": "<|audio>", "eoa": "<audio|>"}
    named |= {"audio": "<|audio|>", "video": "<|video|>"}
    tokenizer = _tokenizer(_template("<|image|>"), **{f"{name}_token": text for name, text in named.items()})
    text = GEMMA | _WINDOW | {"global_head_dim": 8, "use_bidirectional_attention": "vision"}
    tower = {"num_key_value_heads": 2, "head_dim": 8, "position_embedding_size": 320}
    patches = {"patch_size": 2, "pooling_kernel_size": 2}
    config = {
        "text_config": text | {"vocab_size_per_layer_input": len(tokenizer), "max_position_embeddings": 512},
        "vision_config": _TOWER | tower | patches,
        "eoa_token_index": tokenizer.eoa_token_id,
    }
    config |= {f"{n}_token_id": getattr(tokenizer, f"{n}_token_id") for n in named if n != "eoa"}
    whole = {
        "image_processor": {"image_processor_type": "Gemma4ImageProcessor", "max_soft_tokens": 70, **patches},
        "video_processor": {"video_processor_type": "Gemma4VideoProcessor"},
        "feature_extractor": {"feature_extractor_type": "Gemma4AudioFeatureExtractor"},
    }
    return "gemma4", "Gemma4Processor", tokenizer, config, {"processor_config.json": whole}


def _qwen2_5():
    text = TEXT | {"rope_parameters": _AXES | {"mrope_interleaved": False}}
    kind, _, *rest = _qwen("qwen2_5_vl", text, {"window_size": 16, "fullatt_block_indexes": [1]})
    return kind, "Qwen2_5_VLProcessor", *rest


def _llava():
    tokenizer = _tokenizer(_template("<image>\n", takes_strings=False), ["<image>"])
    tower = {"num_hidden_layers": 2, "model_type": "clip_vision_model", "image_size": 16, "patch_size": 4}
    config = {
        "text_config": {**TEXT, "model_type": "llama"},
        "vision_config": _TOWER | tower,
        "image_token_index": tokenizer.convert_tokens_to_ids("<image>"),
    }
    images = {"image_processor_type": "CLIPImageProcessor", "size": {"shortest_edge": 16}, "crop_size": 16}
    whole = {"patch_size": 4, "num_additional_image_tokens": 1, "vision_feature_select_strategy": "default"}
    files = {"preprocessor_config.json": images, "processor_config.json": whole}
    return "llava", "LlavaProcessor", tokenizer, config, files


OLDER = {"qwen2_5_vl": _qwen2_5, "llava": _llava}
"""Families that only some tests add to `VISION`."""
VISION = {
    "smolvlm": _smolvlm,
    "qwen3_5_vl": lambda: _qwen(
        "qwen3_5", QWEN | {"rope_parameters": _AXES | {"partial_rotary_factor": 0.5}}, {}
    ),
    "qwen3_vl": lambda: _qwen(
        "qwen3_vl", TEXT | {"rope_parameters": _AXES}, {"deepstack_visual_indexes": [0]}
    ),
    "gemma3_vl": _gemma3,
    "gemma4_vl": _gemma4,
}


def save_vision(folder, family, **overrides):
    kind, processor, tokenizer, config, files = VISION[family]()
    tokens = {"vocab_size": len(tokenizer), "bos_token_id": None, "eos_token_id": 2, "pad_token_id": 0}
    config["text_config"] = config["text_config"] | tokens | overrides
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **config)
    model = transformers.AutoModelForImageTextToText.from_config(config)
    for name, weight in model.named_parameters():
        if name.endswith("mm_input_projection_weight"):  # Gemma 3's zeros would hide every image
            torch.nn.init.normal_(weight, std=0.1)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content | {"processor_class": processor}))
    return folder


def stock_processor(folder):
    """The processor of `transformers`, less the video part, which needs torchvision."""
    settings, _ = transformers.ProcessorMixin.get_processor_dict(folder)
    name = settings.get("processor_class", "Qwen3VLProcessor")
    if name in ("Idefics3Processor", "Gemma3Processor", "LlavaProcessor"):
        return transformers.AutoProcessor.from_pretrained(folder)
    kind = type(name, (getattr(transformers, name),), {"check_argument_for_proper_class": lambda *_: None})
    images = transformers.Qwen2VLImageProcessorPil if "Qwen" in name else transformers.Gemma4ImageProcessorPil
    parts = dict.fromkeys(kind.get_attributes()) | {
        "tokenizer": transformers.AutoTokenizer.from_pretrained(folder),
        "image_processor": images.from_pretrained(folder),
    }
    return kind(**parts, chat_template=settings["chat_template"])


def picture(number, size=None):
    """Noise, in one of a few shapes."""
    width, height = size or [(32, 32), (32, 16), (16, 24)][number % 3]
    return Image.fromarray(np.random.default_rng(number).integers(0, 256, (height, width, 3), np.uint8))


def image_rows(count):
    """`images` holds numbers for `picture`. The first two rows differ only in theirs, which have one shape.

    The third has two images, the fourth none, and the fifth shares its image with the first.
    """
    rows = []
    for i in range(count):
        images = {1: [3], 2: [1, 2], 3: [], 4: [0]}.get(i, [i])
        word = max(i - 1, 0)
        question = "Say " + " and ".join(["<image>"] * len(images)) + f" {WORDS[word % len(WORDS)]}"
        answer = " ".join(WORDS[(word * 3 + j) % len(WORDS)] for j in range(1 + word % 4))
        rows.append({"prompt": question, "completion": answer, "images": images})
    return rows


def write_image_rows(path, rows):
    """A JSONL file, with the pictures beside it. `rows` are like `image_rows`, with any other columns."""
    for number in {number for row in rows for number in row["images"]}:
        picture(number).save(path.with_name(f"{number}.png"))
    return write_jsonl(path, [row | {"images": [f"{n}.png" for n in row["images"]]} for row in rows])


def stock_messages(row):
    """The question of one of `image_rows`, as a processor takes it."""
    first, *rest = row["prompt"].split("<image>")
    parts = [{"type": "text", "text": first}]
    for number, text in zip(row["images"], rest, strict=True):
        parts += [{"type": "image", "image": picture(number)}, {"type": "text", "text": text}]
    return [{"role": "user", "content": parts}]
