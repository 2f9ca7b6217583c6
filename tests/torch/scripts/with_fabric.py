import lightning
from problem import BATCH, DATA, EPOCHS, Model, optimizer_for, save
from torch.utils.data import DataLoader

fabric, model = lightning.Fabric(), Model()
fabric.launch()
wrapped, optimizer = fabric.setup(model, optimizer_for(model))
loader = fabric.setup_dataloaders(DataLoader(DATA, BATCH, shuffle=True))
for _ in range(EPOCHS):
    for batch in loader:
        optimizer.zero_grad()
        fabric.backward(wrapped(**batch)["loss"])
        optimizer.step()
save(model)
