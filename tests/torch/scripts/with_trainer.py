import sys

from problem import BATCH, DATA, EPOCHS, Model, optimizer_for, save
from transformers import Trainer, TrainingArguments

model = Model()
arguments = TrainingArguments(
    sys.argv[1],
    per_device_train_batch_size=BATCH,
    num_train_epochs=EPOCHS,
    lr_scheduler_type="constant",
    max_grad_norm=0,
)
Trainer(model, arguments, train_dataset=DATA, optimizers=(optimizer_for(model), None)).train()
save(model)
