import json
import sys

import lightning
from problem import BATCH, DATA, EPOCHS, Model, optimizer_for, save
from torch.utils.data import DataLoader


class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.model = Model()

    def prepare_data(self):
        """Lightning waits for this in a Gloo group of its own."""

    def training_step(self, batch):
        loss = self.model(**batch)["loss"]
        self.log("loss", loss, sync_dist=True)
        return loss

    def configure_optimizers(self):
        return optimizer_for(self)


module, layout = Module(), json.loads(sys.argv[2])
trainer = lightning.Trainer(max_epochs=EPOCHS, default_root_dir=sys.argv[1], **layout)
trainer.fit(module, DataLoader(DATA, BATCH, shuffle=True))
save(module.model)
