import torch.distributed as dist
from problem import BATCH, DATA, EPOCHS, Model, optimizer_for, save
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader, DistributedSampler

dist.init_process_group("gloo")
model, mesh = Model(), init_device_mesh("cpu", (dist.get_world_size(),))
for module in (model.first, model.second, model):
    fully_shard(module, mesh=mesh)
optimizer = optimizer_for(model)
for _ in range(EPOCHS):
    for batch in DataLoader(DATA, BATCH, sampler=DistributedSampler(DATA)):
        optimizer.zero_grad()
        model(**batch)["loss"].backward()
        optimizer.step()
save(model, {name: shard.full_tensor() for name, shard in model.state_dict().items()})
dist.destroy_process_group()
