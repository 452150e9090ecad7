-- Compares every response with the file named by the first argument. Once a thread has had as many
-- as the second argument says, it makes the file `enough`.

local threads = {}

function setup(thread)
  table.insert(threads, thread)
end

function init(arguments)
  expected = assert(io.open(arguments[1], "rb")):read("*a")
  enough = tonumber(arguments[2])
  right, wrong = 0, 0
end

function response(status, _, body)
  if status == 200 and body == expected then
    right = right + 1
  else
    wrong = wrong + 1
  end
  if right + wrong == enough then
    assert(io.open("enough", "w")):close()
  end
end

function done(summary)
  local right, wrong, failed = 0, 0, 0
  for _, thread in ipairs(threads) do
    right = right + thread:get("right")
    wrong = wrong + thread:get("wrong")
  end
  for _, count in pairs(summary.errors) do
    failed = failed + count
  end
  print(string.format("right=%d wrong=%d failed=%d", right, wrong, failed))
end
