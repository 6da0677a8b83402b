"""The Python interface in one page: a trainer, the same step by hand, and dropout on its own."""

import gpudrop as gd

config = gd.DecoderConfig(vocab_size=266, width=16, layers=2, heads=2, kv_heads=2, ffn_width=20, context=16)
assert config == gd.DecoderConfig.preset("bridge")
model = gd.Decoder(config, seed=39, device="cpu", dtype="float64")
dropout = gd.Dropout(0.5, seed=39, cursor=0)
batch = gd.Batch(inputs=[[0, 99, 100]], targets=[[99, 100, 1]])
optimizer = gd.AdamW(model.parameters(), lr=1e-3, weight_decay=0.01)

trainer = gd.Trainer(model, optimizer, dropout=dropout, clip=1.0, every=1)
snapshot = trainer.snapshot()
result = trainer.step(batch)
print(
    "trainer:",
    float(result.loss),
    float(result.grad_norm),
    dropout.cursor,
    gd.fingerprint(model.parameters()),
)
trainer.restore(snapshot)

with gd.Tape() as tape:
    out = model.forward(batch, mode="train", dropout=dropout)
tape.backward(out.loss)
norm = gd.clip_grad_norm(model.parameters(), 1.0)
optimizer.step()
optimizer.zero_grad()
print("by hand:", float(out.loss), norm, dropout.cursor, gd.fingerprint(model.parameters()))

x = gd.tensor([[[2.0, -4.0, 0.0, 6.0]]], dtype="float64", device="cpu", requires_grad=True)
y, ticket = dropout.apply(x, mode="train")
print("dropout:", y.numpy(), ticket.mask())
print("logits:", model.logits([[0, 99, 100]]).numpy().shape)
