import shutil
from contextlib import contextmanager

from ska.server import backup
from ska.server.service.upkeep import Upkeep

MINUTE, HOUR, DAY = 60, 3600, 86_400


def keep_up(site, seconds, *devices, step=HOUR):
    """Let time pass while the server's upkeep runs, and each device does what its agent would."""
    upkeep = Upkeep(site.directory)
    upkeep.run()
    for _ in range(seconds // step):
        site.time.advance(step)
        upkeep.run()
        for _ in range(2):
            for device in devices:
                device.sync()
                for peer in device.in_use():
                    device.renew(peer)


def back_up(site):
    return backup.write(site.server, site.file("backup")).file


def copy(site, folder):
    return shutil.copytree(folder, site.file("copy"))


def put_back(saved, folder):
    shutil.rmtree(folder)
    shutil.copytree(saved, folder)


@contextmanager
def stopped(site):
    site.server.close()
    yield
    site.configure()


def snapshot_server(site):
    with stopped(site):
        return copy(site, site.path)


def roll_back_server(site, saved):
    with stopped(site):
        put_back(saved, site.path)
