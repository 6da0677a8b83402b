"""Dropout that can be looked at: each mask has a ticket, from which it or a whole forward can be replayed."""

import gpudrop as gd

x = gd.tensor([2.0, -4.0, 0.0, 6.0])
dropout = gd.Dropout(0.5, seed=0)

y, ticket = dropout.apply(x, mode="train")
print(f"words {ticket.start} to {ticket.end - 1} keep {ticket.mask()} and give {y.numpy()}")
print("eval mode gives the input itself:", dropout.apply(x, mode="eval")[0] is x)

# A ticket is plain data, and all that is needed to make its mask again, anywhere.
travelled = gd.Ticket.from_json(ticket.to_json())
print("the site again:", travelled.apply(x).numpy(), "with the cursor still at", dropout.cursor)

model = gd.Decoder(gd.DecoderConfig.preset("bridge"), seed=39)
batch = gd.Batch(inputs=[[0, 99, 100]], targets=[[99, 100, 1]])
first = model.forward(batch, mode="train", dropout=dropout)
for site in first.tickets:
    print(f"block {site.layer}, {site.site}: words {site.start} to {site.end - 1}, {site.mask().sum()} kept")

again = model.replay(batch, first.tickets)
print("the replay gives identical logits:", again.logits.numpy().tobytes() == first.logits.numpy().tobytes())

try:
    model.replay(gd.Batch(inputs=[[0, 99, 101]], targets=[[99, 100, 1]]), first.tickets)
except gd.ReplayError as refusal:
    print("refused:", refusal)
