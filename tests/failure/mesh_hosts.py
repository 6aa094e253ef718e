"""A controller and two hosts of a mesh, each in a network namespace. In the end one host is cut off."""

import os
import subprocess
import sys

from network import Network, enter_namespaces

PATIENCE = 60
URL = "tcp://10.77.0.2:29600"


def control():
    import torch

    from tensorway import mesh

    class Summer:
        def __init__(self, ranks):
            self.group = ranks.group("host")

        def total(self, shard):
            torch.distributed.all_reduce(total := shard.clone(), group=self.group)
            return total.item()

    with mesh.Context(listen=URL) as context:
        world = mesh.world_mesh(context, context.request_hosts(2, PATIENCE), gpu_per_host=2)
        with mesh.active_mesh(world):
            number = torch.ones(1 << 20) * (2 * world.rank("host") + world.rank("gpu"))
            assert number.reduce("host").reduce("gpu").mean().item() == 6
            assert number.slice_mesh(host=1).to_mesh(world).mean().reduce("gpu", "stack").tolist() == [2, 3]
            assert world.spawn(Summer, world).total(number[0]).result(PATIENCE) == [2, 4, 2, 4]
            print("cut", flush=True)
            input()
            assert mesh.fetch_shard(number.reduce("host")).exception(PATIENCE).rank in (2, 3)
        with mesh.active_mesh(world(host=0)):
            assert torch.ones(()).reduce("gpu").item() == 2


def main():
    if obstacle := enter_namespaces():
        return print(f"skipped: network namespaces cannot be made: {obstacle}")
    network = Network(3)

    def start(host, *arguments, **more):
        settings = {"SECRET": "mesh", "HOST_ID": f"host{host}", "PEER_TIMEOUT_S": "3"}
        environment = os.environ | {f"TENSORWAY_{key}": value for key, value in settings.items()}
        command = [*network.launcher(host), sys.executable, *arguments]
        return subprocess.Popen(command, env=environment | {"SLURM_PROCID": str(host)}, text=True, **more)

    hosts = [start(host, "-m", "tensorway.mesh.host", "--controller", URL) for host in (2, 1)]
    controller = start(0, __file__, "control", stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    try:
        assert controller.stdout.readline() == "cut\n"
        for end in "saddr", "daddr":
            network.cut(f"ip {end} {network.address(2)} drop")
        controller.communicate("\n", PATIENCE)
        assert [each.wait(PATIENCE) for each in (controller, *hosts)] == [0, 1, 0]
        print("passed")
    finally:
        for each in controller, *hosts:
            each.kill()


if __name__ == "__main__":
    control() if sys.argv[1:] else main()
