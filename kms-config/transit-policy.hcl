# What SKA needs of Vault or OpenBao, with Transit at transit/. See docs/guides/vaults.md.
# No path here gives a Transit key out.

# Make a key, allow its deletion, and delete it.
path "transit/keys/ska-*" {
  capabilities = ["create", "update", "delete"]
  allowed_parameters = {
    "type"             = ["aes256-gcm96"]
    "deletion_allowed" = []
  }
}

path "transit/datakey/plaintext/ska-*" {
  capabilities = ["update"]
}

path "transit/decrypt/ska-*" {
  capabilities = ["update"]
}

# Keep the token alive. Vault's `default` policy allows these two as well.
path "auth/token/lookup-self" {
  capabilities = ["read"]
}

path "auth/token/renew-self" {
  capabilities = ["update"]
}
