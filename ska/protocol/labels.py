"""Every label that separates one use of a hash from another."""

# Identifiers
WRAP_KEY_ID = b"ska/v1 wrap key id"
FINGERPRINT = b"ska/v1 fingerprint"
INVITE_CHECKSUM = b"ska/v1 invite checksum"
REQUEST_DIGEST = b"ska/v1 request digest"

# The exchange of enrolment and rekey
TERMS = b"ska/v1 terms"
INVITE_MAC_KEY = b"ska/v1 invite mac key"
SHARE_KEY = b"ska/v1 share key"
PROPOSAL = b"ska/v1 proposal"
COMBINED = b"ska/v1 combined secret"
TRANSCRIPT = b"ska/v1 transcript"
GRANT_KEY = b"ska/v1 grant key"
GRANT = b"ska/v1 grant"
MASTER = b"ska/v1 master secret"
CHAIN = b"ska/v1 chain"
MAC_KEY = b"ska/v1 mac key"

# Messages and calls
MAC = b"ska/v1 mac"
NEXT = b"ska/v1 next chain key"
REQUEST = b"ska/v1 request"
REPLY = b"ska/v1 reply"
REKEY_SECRET = b"ska/v1 rekey secret"

# Links and session keys
SERVER_LINK = b"ska/v1 server link"
OFFER = b"ska/v1 offer"
PART = b"ska/v2 part"
PEER_LINK = b"ska/v1 peer link"
CHILDREN = b"ska/v1 children"
SESSION_KEY = b"ska/v1 session key"
SESSION_TAG = b"ska/v1 session tag"

# The store
RECORD = b"ska/v1 record"
BACKUP = b"ska/v1 backup"
ROW_KEY = b"ska/v2 row key"
VAULT_ENTRY = b"ska/v2 vault entry"
DATA_KEY = b"ska/v2 data key"

# The envelope
PASS_KEY = b"ska/v2 pass key"
STAMP_KEY = b"ska/v2 stamp key"
PASS = b"ska/v2 pass"
DOOR_KEY = b"ska/v2 door key"
LETTER = b"ska/v2 letter"
RECEIPT = b"ska/v2 receipt"
ENVELOPE_DIGEST = b"ska/v2 envelope digest"

# Agents
CLAIM = b"ska/v2 key claim"
GATE_KEY = b"ska/v2 gate key"

# The route
ROUTE = b"ska/v2 route"
CA_KEY = b"ska/v2 ca key"

# Prekeys and rejoining
PREKEY = b"ska/v2 prekey"
TICKET_KEY = b"ska/v2 ticket key"
TICKET = b"ska/v2 ticket"
RECOVERY_SECRET = b"ska/v2 recovery secret"
REJOIN_MAC_KEY = b"ska/v2 rejoin mac key"
APPLICATION = b"ska/v2 application"

# The authority
SIGNING_KEY = b"ska/v2 signing key"
KEY_ID = b"ska/v2 key id"
CHARTER = b"ska/v2 charter"
WARRANT = b"ska/v2 warrant"
ATTESTATION = b"ska/v2 attestation"
TOKEN_DEVICE = b"ska/v2 token device"
DRAFT = b"ska/v2 draft"
AUTHORITY_FILE = b"ska/v2 authority file"
