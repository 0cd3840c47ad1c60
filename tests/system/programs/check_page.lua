-- For wrk: compares every response with the file "page".
local page = io.open("page"):read("*a")
local threads = {}
checked, wrong = 0, 0

function setup(thread)
	table.insert(threads, thread)
end

function response(_, _, body)
	checked = checked + 1
	if body ~= page then
		wrong = wrong + 1
	end
end

function done()
	for _, thread in ipairs(threads) do
		print(string.format("checked %d, wrong %d", thread:get("checked"), thread:get("wrong")))
	end
end
