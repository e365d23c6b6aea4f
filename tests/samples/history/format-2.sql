BEGIN TRANSACTION;
CREATE TABLE counters (
        label TEXT, card TEXT, refusals INTEGER, waits INTEGER, wakes INTEGER, held_back_seconds REAL NOT NULL DEFAULT 0, PRIMARY KEY (label, card));
INSERT INTO "counters" VALUES('night','GPU-1',2,1,0,0.0);
CREATE TABLE jobs (
        number INTEGER PRIMARY KEY, id TEXT NOT NULL UNIQUE, program TEXT NOT NULL, label TEXT NOT NULL,
        command TEXT, cards TEXT, started REAL NOT NULL, outcome TEXT NOT NULL, status INTEGER, reason TEXT,
        cap INTEGER, cap_source TEXT, peak INTEGER, needed INTEGER, host_peak INTEGER,
        waited_seconds REAL, run_seconds REAL, parked_seconds REAL,
        refusals INTEGER, waits INTEGER, wakes INTEGER, escapes TEXT, held_back_seconds REAL NOT NULL DEFAULT 0, log TEXT, program_caps TEXT);
INSERT INTO "jobs" VALUES(1,'18bcfe56800a1b2c3d4','segment','night','segment page.png','GPU-1',1700000000.0,'refused',1,NULL,2147483648,'--memory 2GiB',2097152000,1572864000,734003200,1.5,9.0,0.0,2,1,0,NULL,0.0,NULL,NULL);
CREATE TABLE runs (
        key TEXT, label TEXT, ended REAL, job_needed INTEGER, job_cap INTEGER,
        process_needed INTEGER, process_cap INTEGER, ending TEXT, job TEXT NOT NULL DEFAULT '', digest TEXT NOT NULL DEFAULT '', role TEXT NOT NULL DEFAULT 'user');
INSERT INTO "runs" VALUES('SEGMENT','night',1700000009.0,1572864000,2147483648,1572864000,2147483648,'refused','18bcfe56800a1b2c3d4','fd653ae9','user');
CREATE TABLE outcomes (label TEXT, outcome TEXT, jobs INTEGER, PRIMARY KEY (label, outcome));
INSERT INTO "outcomes" VALUES('night','refused',1);
CREATE INDEX by_time ON jobs (started, outcome, program, label);
CREATE INDEX by_program ON jobs (
        program, outcome, started, label, peak, needed, run_seconds, waited_seconds, refusals);
CREATE INDEX by_key ON runs (key, label, ended);
COMMIT;
PRAGMA application_id = 1196447080;
PRAGMA user_version = 2;
