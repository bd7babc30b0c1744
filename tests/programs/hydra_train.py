"""A seeded Hydra job that writes a log, TensorBoard events and a checkpoint into a dated folder."""

import logging
import time

import hydra
import numpy as np
from hydra.core.config_store import ConfigStore
from hydra.core.hydra_config import HydraConfig
from safetensors.numpy import save_file
from tensorboard.summary import Writer

ConfigStore.instance().store("config", {"seed": 0, "lr": 0.1, "pause": 0.0})
log = logging.getLogger(__name__)


@hydra.main(config_name="config", version_base="1.3")
def main(config):
    folder = HydraConfig.get().runtime.output_dir
    weights, writer = np.random.default_rng(config.seed).normal(size=8), Writer(f"{folder}/events")
    for epoch in range(3):
        began = time.perf_counter()
        weights -= config.lr * weights
        writer.add_scalar("loss", loss := float(weights @ weights), epoch)
        log.info("epoch %d loss %.6f in %.3f ms", epoch, loss, 1000 * (time.perf_counter() - began))
    writer.close()
    save_file({"weights": weights}, f"{folder}/model.safetensors")
    log.info("saved %s/model.safetensors", folder)
    print(f"seconds={1 + config.pause}")


main()
