-- A format-1 ledger, which every release must open. Never regenerate it.
-- Its holder is in another pid namespace and names no boot, so it cannot be shown dead.
PRAGMA application_id = 1196447052;
PRAGMA user_version = 1;
CREATE TABLE leases (position INTEGER PRIMARY KEY, record TEXT, checksum INTEGER);
CREATE TABLE waiters (position INTEGER PRIMARY KEY, record TEXT, checksum INTEGER);
INSERT INTO leases VALUES (1, '{"id": "0123456789ab", "devices": [{"id": "GPU-0", "memory_bytes": 21474836480, "name": "Acme X100", "index": 0, "parent_id": null, "simulated": false, "untraced_bytes": 0}], "exclusive": false, "holders": [{"pid": 4242, "start_ticks": 1234, "boot_id": null, "namespaces": "pid:[1]"}], "acquired_at": "2026-01-01T00:00:00Z", "uid": 1000, "label": "python train.py"}', 3820792026);
INSERT INTO waiters VALUES (1, '{"id": "ba9876543210", "claims": ["GPU-1"], "holders": [{"pid": 4243, "start_ticks": 1234, "boot_id": null, "namespaces": "pid:[1]"}], "renewed_at": 1000.5}', 1954055980);
