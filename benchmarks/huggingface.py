"""The pretrained chatbot in transformers and PEFT, on PyTorch. Runs in .venv-benchmark."""

import peft
import torch
import transformers

from benchmarks import workloads as w
from benchmarks.contest import Round, compete

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def finetuning(precision: str) -> Round:
    """In bfloat16 the frozen weights are held in it too, which spares autocast their copies."""
    dtype = getattr(torch, precision)
    base = transformers.AutoModelForCausalLM.from_pretrained(w.PRETRAINED, dtype=dtype)
    adapters = peft.LoraConfig(r=w.RANK, target_modules="all-linear")
    model = peft.get_peft_model(base, adapters).to(DEVICE).train()
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer = torch.optim.Adam(weights, 1e-5)
    ids = torch.from_numpy(w.token_rows()).long().to(DEVICE)

    def work() -> float:
        for _ in range(w.TUNING_STEPS):
            optimizer.zero_grad()
            with torch.autocast(DEVICE, torch.bfloat16, enabled=dtype == torch.bfloat16):
                loss = model(ids, labels=ids, use_cache=False).loss
            loss.backward()
            torch.nn.utils.clip_grad_norm_(weights, 1.0)
            optimizer.step()
        loss.item()  # Waits for the device.
        return w.TUNING_STEPS * ids.numel()

    return work


def replying(precision: str) -> Round:
    dtype = getattr(torch, precision)
    model = transformers.AutoModelForCausalLM.from_pretrained(w.PRETRAINED, dtype=dtype).to(DEVICE)
    tokenizer = transformers.AutoTokenizer.from_pretrained(w.PRETRAINED)
    messages = [{"role": "user", "content": w.QUESTION}]
    asked = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
    length = {"min_new_tokens": w.REPLY_TOKENS, "max_new_tokens": w.REPLY_TOKENS}

    def work() -> float:
        whole = model.generate(**asked.to(DEVICE), **length, do_sample=False)
        return whole.shape[1] - asked["input_ids"].shape[1]

    return work


if __name__ == "__main__":
    compete({fn.__name__: fn for fn in (finetuning, replying)})
