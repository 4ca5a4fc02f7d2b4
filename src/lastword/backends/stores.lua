-- One caller's records in Redis. stores.py states the rules, and MemoryStore is the same in Python.
--
-- All is in one hash, so Redis's own eviction cannot take a record from under one that needs it:
--
--   value:NAME     the record's bytes
--   record:NAME    its size, and then the names that it needs
--   holders:NAME   how many records need it; an entry holds itself
--   place:NAME     an entry's place in the queue
--   queue:PLACE    the deadline and name of the entry there, unless it was deleted
--   removed, added how many places have left the front of the queue, and have joined its end
--   size           the sum of the records' sizes

local STORED, INCOMPLETE, TOO_LARGE = 0, 1, 2
local LARGE_VALUE = 65536

local hash = KEYS[1]
local clock = redis.call('TIME')
local now = clock[1] * 1000 + math.floor(clock[2] / 1000)

local function read(field) return redis.call('HGET', hash, field) end
local function number(field) return tonumber(read(field)) or 0 end
local function add(field, amount) return redis.call('HINCRBY', hash, field, amount) end
local function exists(name) return redis.call('HEXISTS', hash, 'record:' .. name) == 1 end
local function words(text) return string.gmatch(text, '%S+') end

local function release(name)
  if add('holders:' .. name, -1) > 0 then return end
  local size, needs = string.match(read('record:' .. name), '^(%d+) (.*)$')
  redis.call('HDEL', hash, 'value:' .. name, 'record:' .. name, 'holders:' .. name)
  add('size', '-' .. size)
  for need in words(needs) do release(need) end
end

local function remove(name)
  local place = read('place:' .. name)
  if not place then return 0 end
  redis.call('HDEL', hash, 'place:' .. name, 'queue:' .. place)
  release(name)
  return 1
end

-- Removes the oldest entries, until the rest have not expired and fit the room.
local function trim(room)
  local added = number('added')
  for place = number('removed') + 1, added do
    local queued = read('queue:' .. place)
    if queued then
      local deadline, name = string.match(queued, '^(%d+) (.*)$')
      if tonumber(deadline) > now and number('size') <= room then return end
      remove(name)
    end
    redis.call('HDEL', hash, 'queue:' .. place)  -- A full Redis lets a script write after a deletion.
    add('removed', 1)
  end
  if added > 0 then redis.call('DEL', hash) end
end

-- A user who may not run INFO, like a Redis with no maxmemory, has no bound.
local function callers_room(shares)
  local info = redis.pcall('INFO', 'memory')
  local total = type(info) == 'string' and tonumber(string.match(info, '\nmaxmemory:(%d+)')) or 0
  return total > 0 and total / shares or math.huge
end

-- A large value is left for the client to fetch, and its length stands in its place.
local function get(names)
  local values = {}
  for name in words(names) do
    local length = redis.call('HSTRLEN', hash, 'value:' .. name)
    values[#values + 1] = length > LARGE_VALUE and length or read('value:' .. name)
  end
  return values
end

-- From ARGV[5] on, each record is four arguments: name, value, needs and size. The entry is last.
local function put(milliseconds, capacity, shares)
  local entry = ARGV[#ARGV - 3]
  remove(entry)

  local new, is_new, added = {}, {}, 0
  for at = 5, #ARGV, 4 do
    local name, needs = ARGV[at], ARGV[at + 2]
    if not (is_new[name] or exists(name)) then
      for need in words(needs) do
        if not (is_new[need] or exists(need)) then return INCOMPLETE end
      end
      is_new[name] = true
      new[#new + 1] = at
      added = added + ARGV[at + 3]
    end
  end
  local room = callers_room(shares)
  if added > math.min(capacity, room) then return TOO_LARGE end

  for _, at in ipairs(new) do
    local name, value, needs, size = unpack(ARGV, at, at + 3)
    redis.call('HSET', hash, 'value:' .. name, value, 'record:' .. name, size .. ' ' .. needs)
    for need in words(needs) do add('holders:' .. need, 1) end
  end
  add('holders:' .. entry, 1)
  add('size', added)
  local place = add('added', 1)
  local queued = string.format('%.0f %s', now + milliseconds, entry)
  redis.call('HSET', hash, 'place:' .. entry, place, 'queue:' .. place, queued)
  if redis.call('PTTL', hash) < tonumber(milliseconds) then
    redis.call('PEXPIRE', hash, milliseconds)
  end

  trim(room)
  return exists(entry) and STORED or TOO_LARGE
end

trim(math.huge)
if ARGV[1] == 'get' then return get(ARGV[2]) end
if ARGV[1] == 'put' then return put(ARGV[2], tonumber(ARGV[3]), tonumber(ARGV[4])) end
local removed = remove(ARGV[2])
trim(math.huge)
return removed
