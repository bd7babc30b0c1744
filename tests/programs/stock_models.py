"""Tiny models of the transformers library, on the CPU. Prints a digest of each case's results."""

import hashlib

import torch
from transformers import BertConfig, BertForSequenceClassification, BertModel, GPT2Config, GPT2LMHeadModel

SIZES = {"vocab_size": 64, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
BERT = BertConfig(**SIZES, intermediate_size=64)
MASK = (torch.arange(8) < torch.tensor([[5], [8]])).long()
GPT2 = GPT2Config(**SIZES, bos_token_id=0, eos_token_id=None, pad_token_id=0)


def tokens():
    return torch.randint(1, 64, MASK.shape)


@torch.no_grad()
def embeds():
    model = BertModel(BERT).eval()
    return [model(input_ids=tokens()).last_hidden_state for _ in range(6)]


def classifies():
    model = BertForSequenceClassification(BERT)
    optimizer = torch.optim.AdamW(model.parameters())
    for _ in range(10):
        optimizer.zero_grad()
        model(input_ids=tokens(), attention_mask=MASK, labels=torch.arange(2)).loss.backward()
        optimizer.step()
    return model.parameters()


def generates():
    model = GPT2LMHeadModel(GPT2).eval()
    return [model.generate(tokens(), max_new_tokens=4, do_sample=True) for _ in range(5)]


def decodes():
    torch.set_grad_enabled(False)  # as a decorator, it would make the whole case one region
    model, found = GPT2LMHeadModel(GPT2).eval(), []
    for _ in range(6):
        out = model(input_ids=tokens(), use_cache=True)
        for _ in range(3):
            out = model(input_ids=out.logits[:, -1:].argmax(-1), past_key_values=out.past_key_values)
            found.append(out.logits)
    return found


def main():
    for case in (embeds, classifies, generates, decodes):
        torch.manual_seed(0)
        data = b"".join(each.detach().numpy().tobytes() for each in case())
        print(case.__name__, hashlib.sha256(data).hexdigest()[:16])


if __name__ == "__main__":
    main()
