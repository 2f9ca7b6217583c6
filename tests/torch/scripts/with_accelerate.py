from accelerate import Accelerator
from problem import BATCH, DATA, EPOCHS, ROWS, Model, optimizer_for, save
from torch.utils.data import DataLoader

accelerator, model = Accelerator(), Model()
loader = DataLoader(DATA, BATCH, shuffle=True)
wrapped, optimizer, loader = accelerator.prepare(model, optimizer_for(model), loader)
for _ in range(EPOCHS):
    for batch in loader:
        optimizer.zero_grad()
        accelerator.backward(wrapped(**batch)["loss"])
        optimizer.step()
gathered = [row for batch in loader for row in accelerator.gather(batch["rows"]).tolist()]
assert sorted(gathered) == list(range(ROWS))
save(model)
accelerator.end_training()
