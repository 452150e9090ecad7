%% The mirror of README.md, on Erlang's gen_tcp. The server's sockets are active, and the client's passive.
-module(mirror).
-mode(compile).
-export([main/1]).

-define(LOOPBACK, {127, 0, 0, 1}).
-define(OPTIONS, [binary, {active, false}, {nodelay, true}, {buffer, 65536}]).
-define(TIMEOUT_MS, 20000).

main(["server", "echo", Port]) ->
    {ok, Listener} = gen_tcp:listen(list_to_integer(Port), [{ip, ?LOOPBACK} | ?OPTIONS]),
    accept(Listener);
main(["client", "echo", Port]) ->
    {ok, Sent} = file:read_file("sent"),
    Start = fun(Number) -> spawn_monitor(fun() -> converse(list_to_integer(Port), Sent, Number) end) end,
    lists:foreach(fun await/1, lists:map(Start, ["0", "1", "2"])).

%% The process that accepts a connection owns it, so another takes over the listener.
accept(Listener) ->
    Acceptor = self(),
    spawn_link(fun() ->
        {ok, Socket} = gen_tcp:accept(Listener),
        Acceptor ! accepted,
        echo(Socket)
    end),
    receive
        accepted -> accept(Listener)
    end.

echo(Socket) ->
    ok = inet:setopts(Socket, [{active, once}]),
    receive
        {tcp, Socket, Bytes} ->
            ok = gen_tcp:send(Socket, Bytes),
            echo(Socket);
        {tcp_closed, Socket} ->
            ok
    end.

await({_, Monitor}) ->
    receive
        {'DOWN', Monitor, process, _, Reason} -> normal = Reason
    end.

converse(Port, Sent, Number) ->
    {ok, Socket} = gen_tcp:connect(?LOOPBACK, Port, ?OPTIONS),
    Returned = exchange(Socket, Sent, 0),
    ok = gen_tcp:close(Socket),
    ok = file:write_file("returned-" ++ Number, Returned).

exchange(_, <<>>, _) ->
    [];
exchange(Socket, Unsent, Count) ->
    Length = min(1 bsl (Count rem 17), byte_size(Unsent)),
    {Message, Rest} = split_binary(Unsent, Length),
    ok = gen_tcp:send(Socket, Message),
    {ok, Reply} = gen_tcp:recv(Socket, Length, ?TIMEOUT_MS),
    [Reply | exchange(Socket, Rest, Count + 1)].
