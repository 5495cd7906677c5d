"""Opening the vault that a `--kms` file describes. Each kind's library loads on demand."""

from pathlib import Path

from ska.server.vault import Vault
from ska.server.vault.embedded import EmbeddedVault


def open_vault(directory: Path, kms: Path | None) -> Vault:
    if not kms:
        return EmbeddedVault(directory)
    from ska.server.vault import kms_config
    from ska.server.vault.sealed import SealedVault

    match settings := kms_config.load(kms):
        case kms_config.KeyFileConfig():
            from ska.server.vault.key_file import KeyFile

            return SealedVault(KeyFile(settings))
        case kms_config.TransitConfig():
            from ska.server.vault.transit import TransitVault

            return TransitVault(settings)
        case kms_config.Pkcs11Config():
            from ska.server.vault.hsm import Hsm

            return SealedVault(Hsm(settings))
        case kms_config.CosmianConfig():
            from ska.server.vault.cosmian import CosmianVault

            return CosmianVault(settings)
